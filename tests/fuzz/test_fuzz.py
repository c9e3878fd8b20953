"""Random shapes, strides, lengths and options for every operator, against float64 or the reference's bits.

`--fuzz-seeds 100:200` runs other seeds. On the CPU it shows that the calls are served, and that strides do not matter.
"""

import copy
import dataclasses

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

import neve
from tests.fuzz import calls
from tests.fuzz.draw import Draw
from tests.support.accuracy import assert_within_bound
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


def in_float64(arguments):
    dtypes = torch.bfloat16, torch.float16, torch.float32
    return arguments | {
        name: x.double()
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor) and x.dtype in dtypes and name not in ALWAYS_FLOAT32
    }


def assert_same_values(actual, expected):
    assert actual.shape == expected.shape and (actual.dtype == expected.dtype or not actual.is_floating_point())
    wide = torch.float64 if expected.is_floating_point() else torch.int64
    torch.testing.assert_close(actual.to(wide), expected.to(wide), rtol=0, atol=0, equal_nan=True)


def assert_within_float64s_bound(actual, exact, plain, units):
    if not plain.is_floating_point():
        return assert_same_bits(actual.to(plain.dtype), plain)
    assert torch.equal(actual.double().isnan(), plain.double().isnan())
    actual, exact, plain = (x.double().nan_to_num(0, 0, 0).to(x.dtype) for x in (actual, exact, plain))
    largest = exact.double().abs().max() if exact.numel() else 0
    # A result whose dtype does not follow the operands', such as an FP8 cache, is rounded in `exact` too.
    unit = max(torch.finfo(torch.float32).eps, torch.finfo(exact.dtype).eps)
    assert_within_bound(actual, exact.double(), plain, slack=units * unit * largest)


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_random_call(device, seed, operator):
    if device == "cpu" and seed % 4 != 0:
        pytest.skip("the CPU takes every fourth seed")
    draw = Draw(f"{operator} {seed}")
    arguments, units, function, judge, precision = getattr(calls, operator)(draw)
    function, guards = function or getattr(neve, operator), []

    def lay_out(name, value):
        if isinstance(value, neve.Quantized) and not value.packing:
            return dataclasses.replace(on(device, value), data=lay_out(name, value.data))
        if not isinstance(value, torch.Tensor):
            return on(device, value)
        view, guarded = draw.lay_out(value, device, aligned=name.endswith(("_cache", "states")))
        guards.extend([guarded] * (guarded is not None))
        return view

    laid_out = {name: lay_out(name, value) for name, value in arguments.items()}
    if device == "cpu":
        getattr(neve, operator)(**on("meta", arguments))
    with poisoned_allocations(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
        results = everything_after(function, laid_out)
    results = [x.cpu() for x in results]
    with _disable_current_modes():  # Under a sanitizer, CPU tensors would run the kernels.
        if judge:
            judge(*results)
        elif units:
            exact = everything_after(function, in_float64(copy.deepcopy(arguments)))
            for actual, of_exact, plain in zip(results, exact, everything_after(function, arguments), strict=True):
                actual, plain = (x.to(precision or x.dtype) for x in (actual, plain))
                assert_within_float64s_bound(actual, of_exact, plain, units)
        else:
            for actual, expected in zip(results, everything_after(function, arguments), strict=True):
                assert_same_values(actual, expected)
    for guarded in guards:
        guarded.assert_guards_intact()
