"""Random shapes, strides, lengths and options for every operator, against the reference on plain tensors.

`--fuzz-seeds 100:200` runs other seeds. On the CPU it shows that the calls are served, and that strides do not matter.
"""

import dataclasses

import pytest
import torch
from torch.utils import _pytree as pytree

import neve
from tests.fuzz import calls
from tests.fuzz.draw import Draw
from tests.support.accuracy import assert_lse_close
from tests.support.memory import assert_same_bits, poisoned_allocations
from tests.support.products import on

OPERATORS = [name for name in neve.__all__ if name.islower()]
ALWAYS_FLOAT32 = ("state", "lse_a", "lse_b")


def pytest_generate_tests(metafunc):
    first, end = map(int, metafunc.config.getoption("fuzz_seeds").split(":"))
    metafunc.parametrize("seed", range(first, end))


def everything_after(function, arguments):
    """The results, and the arguments that may have been updated."""
    returned = function(**arguments)
    updated = [x for x in arguments.values() if isinstance(x, torch.Tensor) and x.is_floating_point()]
    return [x for x in pytree.tree_leaves((returned, updated)) if isinstance(x, torch.Tensor)]


def widened(arguments):
    """A float32 call's in float64, as the reference would otherwise round as much as the kernel does."""
    if next(iter(arguments.values())).dtype != torch.float32:
        return arguments
    return arguments | {
        name: x.double()
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor) and x.dtype == torch.float32 and name not in ALWAYS_FLOAT32
    }


def assert_close(actual, expected, units):
    if not expected.is_floating_point() or expected.dtype == torch.float8_e8m0fnu:
        return assert_same_bits(actual.to(expected.dtype), expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    unit, expected = units * torch.finfo(expected.dtype).eps, expected.double()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected, rtol=unit / 2, atol=unit / 2 * largest, equal_nan=True)


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_random_call(request, device, seed, operator):
    # By the marker, since under a sanitizer the GPU's tests have their inputs on the CPU too.
    runs_kernels = request.node.get_closest_marker("gpu") is not None
    if not runs_kernels and seed % 4 != 0:
        pytest.skip("the CPU takes every fourth seed")
    draw = Draw(f"{operator} {seed}")
    arguments, units, function = getattr(calls, operator)(draw)
    function, guards = function or getattr(neve, operator), []

    def lay_out(name, value):
        if isinstance(value, neve.Quantized) and not value.packing:
            return dataclasses.replace(on(device, value), data=lay_out(name, value.data))
        if not isinstance(value, torch.Tensor):
            return on(device, value)
        view, guarded = draw.lay_out(value, device, aligned=name.endswith("_cache"))
        guards.extend([guarded] * (guarded is not None))
        return view

    laid_out = {name: lay_out(name, value) for name, value in arguments.items()}
    if device == "cpu":
        getattr(neve, operator)(**on("meta", arguments))
    with poisoned_allocations(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
        results = everything_after(function, laid_out)
    references = everything_after(function, widened(arguments) if runs_kernels and units else arguments)
    for position, (actual, expected) in enumerate(zip(results, references, strict=True)):
        if position == 1 and arguments.get("return_lse"):
            assert_lse_close(actual.cpu(), expected.double())
        else:
            assert_close(actual.cpu(), expected.float() if expected.dtype == torch.float64 else expected, units)
    for guarded in guards:
        guarded.assert_guards_intact()
