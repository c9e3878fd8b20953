"""The way from a public function to its kernel, for operators whose checks need only shapes, dtypes and options.

Small kernels take less time than their checks, so an eager call whose signature has passed before goes straight
to the compiled function.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neve.runtime import tensors
from neve.runtime.library import define_op
from neve.runtime.rules import Allocation, Arrays, Plan, check_dtype, check_shape

Function = Callable[..., None]

_MOST_SIGNATURES = 4096
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))
_is_compiling, _dispatch_modes = torch.compiler.is_dynamo_compiling, torch._C._len_torch_dispatch_stack
_is_grad_enabled, _is_deterministic = torch.is_grad_enabled, torch._C._get_deterministic_algorithms
# What Inductor's code calls, at a third of the cost of `torch.empty`. It fills nothing in deterministic mode.
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


# An output's position, shape, strides and dtype.
_Missing = tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]


class _Shortcut(NamedTuple):
    device: int
    function: Function
    missing: Sequence[_Missing]
    constants: tuple[Any, ...]


class Operator:
    """
    Args:
        inputs, updated, outputs: the tensors' public names, in the order of a call.
        required: the tensors that may not be None. The first decides the device.
        strided: those whose last dimension need not be contiguous.
        constants: the schema of the scalars that `plan` returns.
        plan: takes the tensors' descriptions, whether a kernel's limits apply, and the options.
        reference: takes the tensors and the scalars, and writes the results.
        find: takes the same, and returns the function to call. That gets the updated tensors twice, as exports do.
    """

    def __init__(
        self,
        name: str,
        *,
        inputs: Sequence[str],
        updated: Sequence[str] = (),
        outputs: Sequence[str] = (),
        required: Sequence[str],
        strided: Sequence[str] = (),
        constants: str = "",
        plan: Callable[..., Plan],
        reference: Function,
        find: Callable[..., Function],
    ) -> None:
        self._names, self._required, self._strided = (*inputs, *updated, *outputs), required, strided
        self._first_written, self._first_output = len(inputs), len(inputs) + len(updated)
        self._exported = itemgetter(*range(self._first_output), *range(self._first_written, len(self._names)))
        self._plan, self._find = plan, find
        self._shortcuts: dict[object, _Shortcut] = {}
        arguments = [
            f"Tensor{f'(t{i}!)' * (i >= len(inputs))}{'?' * (own not in required)} {own.replace('.', '_')}"
            for i, own in enumerate(self._names)
        ]
        schema = f"{name}({', '.join(filter(None, [*arguments, constants]))}) -> ()"
        self._op = define_op(schema, cpu=reference, cuda=self._launch)

    def run(self, given: list[Any], options: tuple[Any, ...] = ()) -> list[Any]:
        """Returns `given`, with the outputs that it lacked."""
        if _is_compiling() or _dispatch_modes() or _is_deterministic():
            return self._check_and_run(given, options, None)
        parts: list[Any] = [options, _is_grad_enabled()]
        signature: object
        try:
            for position, x in enumerate(given):
                if x is not None:
                    parts += position, x.shape, x.stride(), x.dtype, x.device, x.requires_grad, type(x)
            shortcut = self._shortcuts.get(signature := tuple(parts))
        except (AttributeError, TypeError):  # The checks will say what is wrong, if anything is.
            signature = shortcut = None
        if shortcut is None or shortcut.device != torch._C._cuda_getDevice():
            return self._check_and_run(given, options, signature)
        _, function, missing, constants = shortcut
        for position, shape, strides, dtype in missing:
            given[position] = _empty_on_current_gpu(shape, strides, dtype)
        function(*self._exported(given) + constants)
        return given

    def _launch(self, *arguments: Any) -> None:
        self._find(*arguments)(*self._exported(arguments), *arguments[len(self._names) :])

    def _check_and_run(self, given: list[Any], options: tuple[Any, ...], signature: object) -> list[Any]:
        named = dict(zip(self._names, given, strict=True))
        first = named[self._required[0]]
        arrays = tensors.describe(
            {name: named[name] for name in self._required},
            {name: tensor for name, tensor in named.items() if name not in self._required},
        )
        outputs, constants = self._plan(arrays, tensors.needs_kernel(first), *options)
        tensors.check_rows(**{name: tensor for name, tensor in named.items() if name not in self._strided})
        tensors.check_writable(**{name: named[name] for name in self._names[self._first_written :]})

        missing = self._missing_outputs(arrays, outputs)
        for position, shape, strides, dtype in missing:
            given[position] = torch.empty_strided(shape, strides, dtype=dtype, device=first.device)
        self._op(*given, *constants)
        if signature is not None and first.is_cuda and all(type(x) in _PLAIN_TYPES for x in given):
            if len(self._shortcuts) >= _MOST_SIGNATURES:
                self._shortcuts.clear()
            function = self._find(*given, *constants)
            self._shortcuts[signature] = _Shortcut(first.get_device(), function, missing, constants)
        return given

    def _missing_outputs(self, arrays: Arrays, outputs: Sequence[Allocation | None]) -> list[_Missing]:
        missing = []
        for position, output in enumerate(outputs, self._first_output):
            name = self._names[position]
            if name not in arrays:
                if output is not None:
                    missing.append((position, tuple(output.shape), _strides(output), getattr(torch, output.dtype)))
            elif output is None:
                raise ValueError(f"{name} must be None, as this call has no such result")
            else:
                check_dtype(arrays[name], [output.dtype])
                check_shape(arrays[name], output.shape, "that of the result")
        return missing


def _strides(output: Allocation) -> tuple[int, ...]:
    if output.strides is not None:
        return tuple(output.strides)
    strides = [1] * len(output.shape)
    for axis in range(len(strides) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(output.shape[axis], 1)
    return tuple(strides)
