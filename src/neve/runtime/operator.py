"""The way from a public function to its kernel, for operators whose checks need only shapes, dtypes and options.

Small kernels take less time than their checks, so an eager call whose signature has passed before goes straight
to the compiled function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neve.runtime import tensors
from neve.runtime.library import define_op
from neve.runtime.rules import Allocation, Arrays, Plan, check_dtype, check_shape

Function = Callable[..., None]

_MOST_SIGNATURES = 4096
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))
_is_compiling, _dispatch_modes = torch.compiler.is_compiling, torch._C._len_torch_dispatch_stack


class _Shortcut(NamedTuple):
    function: Function
    allocators: Sequence[tuple[int, Callable[[], Tensor]]]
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
        self._plan, self._find = plan, find
        self._shortcuts: dict[object, _Shortcut] = {}
        arguments = [
            f"Tensor{f'(t{i}!)' * (i >= len(inputs))}{'?' * (own not in required)} {own.replace('.', '_')}"
            for i, own in enumerate(self._names)
        ]
        schema = f"{name}({', '.join(filter(None, [*arguments, constants]))}) -> ()"
        self._op = define_op(schema, cpu=reference, cuda=self._launch)

    def __call__(self, given: list[Any], options: tuple[Any, ...] = ()) -> list[Any]:
        """Returns `given`, with the outputs that it lacked."""
        if _is_compiling() or _dispatch_modes():
            return self._check_and_run(given, options, None)
        signature: object
        try:
            signature = (
                options,
                torch.is_grad_enabled(),
                *[
                    x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, type(x))
                    for x in given
                ],
            )
            shortcut = self._shortcuts.get(signature)
        except (AttributeError, TypeError):  # The checks will say what is wrong, if anything is.
            signature = shortcut = None
        if shortcut is None:
            return self._check_and_run(given, options, signature)
        function, allocators, constants = shortcut
        for position, allocate in allocators:
            given[position] = allocate()
        function(*given[: self._first_output], *given[self._first_written :], *constants)
        return given

    def _launch(self, *arguments: Any) -> None:
        self._find(*arguments)(*arguments[: self._first_output], *arguments[self._first_written :])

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
        for position, output in missing:
            given[position] = _allocator(output, first.device)()
        self._op(*given, *constants)
        if signature is not None and first.is_cuda and all(type(x) in _PLAIN_TYPES for x in given):
            if len(self._shortcuts) >= _MOST_SIGNATURES:
                self._shortcuts.clear()
            allocators = [(position, _allocator(output, first.device)) for position, output in missing]
            self._shortcuts[signature] = _Shortcut(self._find(*given, *constants), allocators, constants)
        return given

    def _missing_outputs(self, arrays: Arrays, outputs: Sequence[Allocation | None]) -> list[tuple[int, Allocation]]:
        missing = []
        for position, output in enumerate(outputs, self._first_output):
            name = self._names[position]
            if name not in arrays:
                missing += [] if output is None else [(position, output)]
            elif output is None:
                raise ValueError(f"{name} must be None, as this call has no such result")
            else:
                check_dtype(arrays[name], [output.dtype])
                check_shape(arrays[name], output.shape, "that of the result")
        return missing


def _allocator(output: Allocation, device: torch.device) -> Callable[[], Tensor]:
    strides = output.strides
    if strides is None:
        strides = [1] * len(output.shape)
        for axis in range(len(strides) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * torch.sym_max(output.shape[axis], 1)
    dtype = getattr(torch, output.dtype)
    return functools.partial(torch.empty_strided, tuple(output.shape), tuple(strides), dtype=dtype, device=device)
