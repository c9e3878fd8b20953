"""Runs a call's steps on torch's tensors. Names are resolved when it is made, so they cost nothing later."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from neve.build.background import NotReady
from neve.runtime import exports, tally, torch_private
from neve.runtime.arrays import Array
from neve.runtime.records import Picker, picker
from neve.runtime.steps import Launch, Steps
from neve.runtime.tensors import DTYPES


class Program:
    def __init__(self, steps: Steps, field_count: int, device: torch.device) -> None:
        self._device, self._index = device, device.index
        self._may_allocate_fast = device.type == "cuda" and torch_private.empty_on_current_gpu is not None
        self._allocations = [(x.slot, x.shape, x.strides, DTYPES[x.dtype]) for x in steps.allocations]
        self._views = [(view.slot, base.slot, view.shape, view.strides, offset) for view, base, offset in steps.views]
        # After a call's own values come its scratch and views, and then the steps' constants.
        self._field_count = field_count
        self._later_values: list[Any] = [None] * (steps.slot_count - field_count)
        self._calls: list[tuple[Callable[..., object], Picker]] = []
        for step in steps.steps:
            if type(step) is Launch:
                launcher = exports.load_launcher(step.kernel, steps.gpu, **step.variant)
                self._calls.append((launcher, self._picker(exports.in_order(step.kernel, step.arguments))))
            else:
                self._calls.append((step.function, self._picker(step.arguments)))  # type: ignore[union-attr]
        if tally.is_counting():
            self._calls.append((tally.count_call, lambda values: ()))

    def run(self, values: list[Any]) -> None:
        """Takes a call's flat values, and fills in the results that were None."""
        values += self._later_values
        if self._allocations:
            empty: Any = self._empty
            is_fast = self._may_allocate_fast and torch_private.current_gpu() == self._index
            if is_fast and not torch_private.is_deterministic():
                empty = torch_private.empty_on_current_gpu
            for slot, shape, strides, dtype in self._allocations:
                values[slot] = empty(shape, strides, dtype)
        for slot, base, shape, strides, offset in self._views:
            start = values[base].storage_offset() + offset if offset else None
            values[slot] = values[base].as_strided(shape, strides, start)
        for function, pick in self._calls:
            function(*pick(values))

    def with_rows(self, rows: int) -> "Program | None":
        """The same calls, for results of so many rows. None if there is scratch or a view, which would not follow."""
        if self._views or any(slot >= self._field_count for slot, *_ in self._allocations):
            return None
        vars(resized := object.__new__(Program)).update(vars(self))
        resized._allocations = [(slot, (rows, *shape[1:]), *rest) for slot, shape, *rest in self._allocations]  # type: ignore[misc]
        return resized

    def _empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def _picker(self, arguments: Iterable[Any]) -> Picker:
        slots, constants = [], self._later_values
        for argument in arguments:
            if type(argument) is Array:
                slots.append(argument.slot)
            else:
                slots.append(self._field_count + len(constants))
                constants.append(argument)
        return picker(slots)


def idle_program(unfinished: Steps, results: Iterable[Array], field_count: int, device: torch.device) -> Program:
    """Stands in for steps that lack a module in a rehearsal, and has their other modules compiled too."""
    for step in unfinished.steps:
        if type(step) is Launch:
            with contextlib.suppress(NotReady):
                exports.load_launcher(step.kernel, unfinished.gpu, **step.variant)
    steps = Steps(unfinished.gpu, field_count)
    for result in results:
        steps.allocations.append(result)
        steps.run(Tensor.zero_, result)
    return Program(steps, field_count, device)
