"""The way from a public function to its kernel, for operators whose checks need only shapes, dtypes and options."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from neve.runtime import tensors
from neve.runtime.library import define_op
from neve.runtime.rules import Allocation, Arrays, Plan, check_dtype, check_shape
from neve.runtime.shortcuts import Shortcuts, empty_on_current_gpu

Function = Callable[..., None]

# An output's position, shape, strides and dtype.
_Missing = tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]


class _Shortcut(NamedTuple):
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
        self._shortcuts: Shortcuts[_Shortcut] = Shortcuts()
        arguments = [
            f"Tensor{f'(t{i}!)' * (i >= len(inputs))}{'?' * (own not in required)} {own.replace('.', '_')}"
            for i, own in enumerate(self._names)
        ]
        schema = f"{name}({', '.join(filter(None, [*arguments, constants]))}) -> ()"
        self._op = define_op(schema, cpu=reference, cuda=self._launch)

    def run(self, given: list[Any], options: tuple[Any, ...] = ()) -> list[Any]:
        """Returns `given`, with the outputs that it lacked."""
        signature, shortcut = self._shortcuts.find(given, options)
        if shortcut is None:
            return self._check_and_run(given, options, signature)
        function, missing, constants = shortcut
        for position, shape, strides, dtype in missing:
            given[position] = empty_on_current_gpu(shape, strides, dtype)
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
        if self._shortcuts.admits(signature, first, given):
            shortcut = _Shortcut(self._find(*given, *constants), missing, constants)
            self._shortcuts.keep(signature, first.get_device(), shortcut)
        return given

    def _missing_outputs(self, arrays: Arrays, outputs: Sequence[Allocation | None]) -> list[_Missing]:
        missing = []
        for position, output in enumerate(outputs, self._first_output):
            name = self._names[position]
            if name not in arrays:
                if output is not None:
                    missing.append((position, *tensors.layout_of(output)))
            elif output is None:
                raise ValueError(f"{name} must be None, as this call has no such result")
            else:
                check_dtype(arrays[name], [output.dtype])
                check_shape(arrays[name], output.shape, "that of the result")
        return missing
