"""The one way from a public function to its kernels.

An operator is a record of its arguments (records.py) and three functions of that: a check, a PyTorch reference, and
its steps on a GPU. This module gives every operator the rest: allocation, the torch op, the rule of aliasing, version
counters, and a cache. Small kernels take less time than their checks, so the check and the steps run once for each
signature. They are given nothing but that signature, which therefore cannot leave out anything that they depend on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from neve.build.background import NotReady
from neve.build.errors import UnsupportedError
from neve.build.settings import is_on
from neve.runtime import overlap, tensors
from neve.runtime.arrays import ADDRESS_PERIOD, Allocation, Array, contiguous_strides
from neve.runtime.buckets import Buckets, round_signature
from neve.runtime.checks import Outputs, check_dtype, check_shape
from neve.runtime.library import define_op
from neve.runtime.log import log_steps
from neve.runtime.program import Program, idle_program
from neve.runtime.ranges import Range, check_ranges
from neve.runtime.records import Picker, R, Record, picker
from neve.runtime.steps import Steps
from neve.runtime.torch_private import increment_versions, is_eager

Results = Sequence[Any]
"""A call's outputs, in the record's order. One that the call does not have is None."""

OPERATORS: dict[str, "Operator[Any]"] = {}
"""Those whose modules have been imported, by their op's name."""

_MOST_SIGNATURES = 16384
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_LOW_BITS = ADDRESS_PERIOD - 1
_address_of = Tensor.data_ptr


class _Prepared(NamedTuple):
    program: Program
    aliasing: overlap.Aliasing | None
    """None if the caller brought no tensor to be written."""
    pick_written: Picker
    needs_gradients: bool


class _Unusual(Exception):
    """The signature is not one of plain tensors on one device. The torch op serves the call, or says what is wrong."""


class Operator(Generic[R]):
    """
    Args:
        record: the type of a call.
        check: takes a call of `Array`s and whether a GPU's limits apply. It raises, or returns the results' layouts.
        reference: takes a call of tensors, and writes the results in plain PyTorch. CPU tensors run it.
        steps: takes a call of `Array`s, and adds what a GPU does for it. With None, a GPU runs the reference too.
        names, required: as in `Record`.
        in_place: gives an input and an output that the kernel allows to be the very same view, if there are such.
        ranges: gives the limits of a call's indices, for `NEVE_CHECK`.
        buckets: if near token counts may share their checks and steps.
        differentiable: the paths of the tensors that may require a gradient.
        differentiate: runs a call in which one does. If it is eager, it is also given what runs the forward pass.
    """

    def __init__(
        self,
        name: str,
        record: type[R],
        *,
        check: Callable[[Any, bool], Outputs],
        reference: Callable[[Any], None],
        steps: Callable[[Any, Steps], None] | None,
        names: Mapping[str, str] = {},
        required: Iterable[str] = (),
        in_place: Callable[[Any], tuple[Array, Array] | None] = lambda call: None,
        ranges: Callable[[Any], Iterable[Range]] | None = None,
        buckets: Buckets | None = None,
        differentiable: Sequence[str] = (),
        differentiate: Callable[[Any, Callable[[], Results] | None], Results] | None = None,
    ) -> None:
        self.name, self.record = name, Record(record, names, required)
        self._check, self._reference, self._steps, self._in_place = check, reference, steps, in_place
        self._ranges, self._differentiable, self._differentiate = ranges, differentiable, differentiate
        fields = list(enumerate(self.record.fields))
        self._tensor_fields = [(slot, field) for slot, field in fields if field.role.is_tensor]
        self._option_fields = [(slot, field) for slot, field in fields if not field.role.is_tensor]
        self._output_fields = [(slot, field) for slot, field in fields if field.role.is_output]
        self._output_slots = [slot for slot, _ in self._output_fields]
        self._pick_outputs = picker(self._output_slots)
        self._written_slots = [slot for slot, field in fields if field.role.is_written]
        self._per_call_slots = [slot for slot, field in fields if field.role.is_per_call]
        self._list_slots = [slot for slot, field in fields if field.schema_type.endswith("[]")]
        paths = [field.path for _, field in fields]
        self._buckets, self._token_slots = buckets, [paths.index(path) for path in buckets.paths] if buckets else []
        self._op = define_op(name, self.record.schema_arguments(), self._run_op, tuple(self._written_slots))
        OPERATORS[name] = self

    def __call__(self, call: R) -> Results:
        values = self.record.flatten(call)
        if not is_eager():
            return self._dispatch(values)
        try:
            prepared = self._look_up(values, torch.is_grad_enabled())
        except (_Unusual, TypeError):  # An option may be unhashable.
            prepared = None
        if prepared is None:
            return self._dispatch(values)
        if prepared.needs_gradients:
            assert self._differentiate
            return self._differentiate(call, functools.partial(self._execute, prepared, values))
        return self._execute(prepared, values)

    def run_if_eager(self, call: R) -> Results | None:
        """None if the call would need the torch op, for a caller that has a better op of its own."""
        values = self.record.flatten(call)
        try:
            prepared = self._look_up(values, False) if is_eager() else None
        except _Unusual:
            return None
        return prepared and self._execute(prepared, values)

    def run_below_autograd(self, call: R) -> Results:
        """Runs a call from inside another op, whose tensors are real and whose arguments have been checked."""
        return self._run_real(self.record.flatten(call))

    def _run_op(self, *values: Any) -> None:
        self._run_real([*values])

    def _run_real(self, values: list[Any]) -> Results:
        for slot in self._list_slots:
            values[slot] = tuple(values[slot])
        try:
            return self._execute(self._look_up(values, False), values)
        except _Unusual:  # Subclasses of Tensor that leave dispatching alone arrive as they are.
            plain = [x.as_subclass(Tensor) if isinstance(x, Tensor) else x for x in values]
            return self._execute(self._look_up(plain, False), plain)

    def _look_up(self, values: list[Any], grad_enabled: bool) -> _Prepared:
        try:
            signature = [
                x
                if x is None or type(x) not in _PLAIN_TYPES
                else (
                    x.shape,
                    x.stride(),
                    x.dtype,
                    x.device,
                    x.data_ptr() & _LOW_BITS,
                    x.requires_grad and grad_enabled,
                )
                for x in values
            ]
        except RuntimeError:  # Sparse and nested tensors have no strides.
            raise _Unusual from None
        for slot in self._per_call_slots:
            signature[slot] = 0
        try:
            return _prepare(self, *signature)
        except NotReady as rehearsal:
            stand_in: _Prepared = rehearsal.stand_in
            return stand_in

    def _execute(self, prepared: _Prepared, values: list[Any]) -> Results:
        program, aliasing, pick_written, _ = prepared
        if aliasing:
            if copied := overlap.inputs_to_copy(aliasing, *map(_address_of, aliasing.pick(values))):
                return self._run_real([x.detach().clone() if slot in copied else x for slot, x in enumerate(values)])
            increment_versions(pick_written(values))
        program.run(values)
        return self._pick_outputs(values)

    def _dispatch(self, values: list[Any]) -> Results:
        """The route that torch.compile traces, and that modes, subclasses and meta tensors take."""
        described, given = list(values), {}
        for slot, field in self._tensor_fields:
            if values[slot] is not None or not field.is_optional:
                described[slot], given[field.name] = tensors.describe(field.name, values[slot], slot), values[slot]
        tensors.check_same_device(given)
        self._normalize_options(values)
        for slot, field in self._option_fields:
            described[slot] = None if field.role.is_hint and torch.compiler.is_compiling() else values[slot]
        first = next(iter(given.values()))
        missing, needs_gradients = self._check_call(described, tensors.has_gpu_limits(first))
        if needs_gradients:
            assert self._differentiate
            return self._differentiate(self.record.build(values), None)
        for slot, (shape, dtype, strides) in missing:
            options = {"dtype": tensors.DTYPES[dtype], "device": first.device}
            values[slot] = (
                torch.empty(shape, **options) if strides is None else torch.empty_strided(shape, strides, **options)
            )
        self._op(*values)
        return [values[slot] for slot in self._output_slots]

    def _normalize_options(self, values: list[Any]) -> None:
        for slot, field in self._option_fields:
            if values[slot] is not None or not field.is_optional:
                values[slot] = field.normalize(field.name, values[slot])

    def _check_call(self, described: list[Any], on_gpu: bool) -> tuple[list[tuple[int, Allocation]], bool]:
        """Returns the results that the caller did not bring, and whether the call needs gradients."""
        needs_gradients = False
        for slot, field in self._tensor_fields:
            if (array := described[slot]) is not None and array.needs_gradient:
                if field.path not in self._differentiable:
                    raise UnsupportedError(
                        f"{field.name} requires a gradient, which neve cannot give: use torch.no_grad()"
                    )
                needs_gradients = True
        outputs = self._check(self.record.build(described), on_gpu)
        for slot, field in self._tensor_fields:
            if (array := described[slot]) is not None:
                _check_strides(array, field.role.is_strided, field.role.is_written)
        missing = []
        for slot, field in self._output_fields:
            wanted, given = outputs.get(field.path), described[slot]
            if given is None:
                missing += [] if wanted is None else [(slot, wanted)]
            elif wanted is None:
                raise ValueError(f"{field.name} must be None, as this call has no such result")
            else:
                check_dtype(given, [wanted.dtype])
                check_shape(given, wanted.shape, "that of the result")
        return missing, needs_gradients

    def _prepare_by_bucket(self, signature: tuple[Any, ...]) -> _Prepared | None:
        rounded = self._buckets and round_signature(signature, self._token_slots, self._buckets.round_up)
        if not rounded or is_on("NEVE_LOG"):
            return None
        try:
            program, aliasing, *rest = _prepare(self, *rounded.signature)
        except (ValueError, TypeError, UnsupportedError, NotReady):  # Each must have the call's own shapes.
            return None
        if not (resized := program.with_rows(rounded.tokens)):
            return None
        return _Prepared(resized, aliasing and aliasing.with_rows(rounded.slots, rounded.tokens), *rest)  # type: ignore[arg-type]

    def _prepare(self, signature: tuple[Any, ...]) -> _Prepared:
        described, device = self._read_signature(signature)
        gpu = tensors.find_gpu(device)
        missing, needs_gradients = self._check_call(described, gpu is not None)
        written = [slot for slot in self._written_slots if described[slot] is not None]
        aliasing = self._find_aliasing(described, written) if written else None

        steps = Steps(gpu, len(described))  # type: ignore[arg-type]
        for slot, (shape, dtype, strides) in missing:
            name = self.record.fields[slot].name
            described[slot] = Array(name, tuple(shape), dtype, tuple(strides or contiguous_strides(shape)), slot)
            steps.allocations.append(described[slot])
        for slot in self._per_call_slots:
            described[slot] = Array(self.record.fields[slot].name, (), "int64", (), slot)
        results = list(steps.allocations)
        try:
            self._add_steps(described, device, steps)
            program = Program(steps, len(described), device)
        except NotReady as rehearsal:  # It is raised on, so that the stand-in is not cached.
            rehearsal.stand_in = _Prepared(
                idle_program(steps, results, len(described), device), None, picker([]), False
            )
            raise
        return _Prepared(program, aliasing, picker(written), needs_gradients)

    def _add_steps(self, described: list[Any], device: torch.device, steps: Steps) -> None:
        gpu = tensors.find_gpu(device)
        if self._ranges and (gpu is None or is_on("NEVE_CHECK")):
            steps.run(self._check_ranges, device, *described)
        if gpu is None:
            steps.run(self._run_reference, *described)
        elif self._steps is None:
            steps.run(self._run_in_torch, *described)
        else:
            self._steps(self.record.build(described), steps)
        if gpu is not None and is_on("NEVE_LOG"):
            log_steps(self.name, described, steps)

    def _read_signature(self, signature: tuple[Any, ...]) -> tuple[list[Any], torch.device]:
        described, found = list(signature), None
        for slot, field in self._tensor_fields:
            if (entry := signature[slot]) is None and field.is_optional:
                continue
            if type(entry) is not tuple or len(entry) != 6 or type(entry[0]) is not torch.Size:
                raise _Unusual
            shape, strides, dtype, device, address, needs_gradient = entry
            if device != (found := found or device):
                raise _Unusual
            name = tensors.DTYPE_NAMES[dtype]
            described[slot] = Array(field.name, tuple(shape), name, strides, slot, address, needs_gradient)
        assert found is not None
        if found.type not in ("cuda", "cpu"):
            raise _Unusual
        for slot, field in self._option_fields:
            if type(signature[slot]) is tuple and not field.schema_type.endswith("[]"):
                raise _Unusual
        self._normalize_options(described)
        return described, found

    def _find_aliasing(self, described: list[Any], written: list[int]) -> overlap.Aliasing:
        read = [described[slot] for slot, field in self._tensor_fields if described[slot] and slot not in written]
        in_place = self._in_place(self.record.build(described))
        return overlap.Aliasing(read, [described[slot] for slot in written], in_place if all(in_place or ()) else None)

    def _check_ranges(self, device: torch.device, *values: Any) -> None:
        assert self._ranges
        if is_on("NEVE_CHECK") and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            check_ranges(self._ranges(self.record.build(values)))

    def _run_reference(self, *values: Any) -> None:
        # The kernels heed neither autocast nor a default device, so the reference must not either.
        on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with on_cpu, torch.autocast("cpu", enabled=False), torch.no_grad():
            self._run_in_torch(*values)

    def _run_in_torch(self, *values: Any) -> None:
        self._reference(self.record.build(values))


# `typed` keeps 2.0 from passing as 2, which it equals.
@functools.lru_cache(_MOST_SIGNATURES, typed=True)
def _prepare(operator: Operator[Any], *signature: Any) -> _Prepared:
    return operator._prepare_by_bucket(signature) or operator._prepare(signature)


forget_signatures = _prepare.cache_clear


def _check_strides(array: Array, is_strided: bool, is_written: bool) -> None:
    if not is_strided and array.shape and array.strides[-1] != 1 and array.shape[-1] > 1 and array.size > 0:
        raise ValueError(
            f"the last dimension of {array.name} must be contiguous, but its stride is {array.strides[-1]}"
        )
    for length, stride in zip(array.shape, array.strides, strict=True) if is_written else ():
        if stride == 0 and length > 1 and array.size > 0:
            raise ValueError(f"{array.name} is written, so it must not be a broadcast view (strides {array.strides})")
