"""The grouped GEMM: segments of rows, each with a weight of its own."""

import itertools
from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.gemm import checks, reference
from neve.ops.gemm.grouped.steps import Epilogue, Segments, launch_grouped_linear
from neve.ops.quant.encoded import encoded, values_of
from neve.ops.quant.operand import Operand, operand_of
from neve.ops.quant.quantized import Quantized
from neve.runtime.arrays import Array
from neve.runtime.checks import INDICES, Outputs, as_positive, check_axes, check_dtype, check_served_count, check_shape
from neve.runtime.operator import Operator
from neve.runtime.ranges import PADDING, Range, offset_ranges
from neve.runtime.records import A, Output, Strided
from neve.runtime.steps import Steps
from neve.runtime.tensors import optional_dtype_name


def grouped_linear(
    x: Tensor | Quantized,
    w: Tensor | Quantized,
    offsets: Tensor,
    *,
    lens: Tensor | None = None,
    weight_ids: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A grouped GEMM: `linear` of each segment of x's rows with its own matrix of w.

    Args:
        x: `[rows, K]`.
        w: `[G, N, K]`.
        offsets: `[segments + 1]`; segment s is the rows from `offsets[s]` to `offsets[s + 1]`.
        lens: `[segments]`; only so many of a segment's first rows count.
        weight_ids: `[segments]`, by default 0, 1, 2... A segment whose id is out of range is skipped.
        bias: `[N]` or `[G, N]`.
        out_dtype: by default that of `out`, or of a side that is not quantised, or else bfloat16.
        batch_invariant: give a row the same bits whatever other rows the call has. Only on Blackwell do they vary.
        out: its rows that no segment owns are left as they are. Without it, they are zeros.

    Returns:
        `[rows, N]`.

    Raises:
        ValueError, TypeError: if the operands do not fit each other.
        UnsupportedError: on a GPU, for a float32 operand, or a K that is no multiple of 8 for 16-bit weights, of 32 for
            4-bit ones or of 16 for others.
    """
    dtype = optional_dtype_name("out_dtype", out_dtype)
    call = GroupedLinear(
        operand_of(x), operand_of(w), offsets, lens, weight_ids, bias, out, dtype, out is None, batch_invariant
    )
    result: Tensor = _OPERATOR(call)[0]
    return result


class GroupedLinear(NamedTuple, Generic[A]):
    x: Operand[A]
    w: Operand[A]
    offsets: Strided[A]
    lens: Strided[A] | None
    weight_ids: Strided[A] | None
    bias: Strided[A] | None
    out: Output[A]
    out_dtype: str | None
    clears: bool
    batch_invariant: bool


def _check(call: GroupedLinear[Array], on_gpu: bool) -> Outputs:
    (x, w), plain_dtype = checks.check_operands((call.x, call.w), on_gpu)
    check_axes(x, "rows", "K")
    check_axes(w, "G", "N", "K")
    offsets, matrices = call.offsets, as_positive("the number of matrices in w", w.shape[0])
    check_dtype(offsets, INDICES)
    check_axes(offsets, "segments + 1")
    if call.weight_ids is None:
        check_shape(offsets, [matrices + 1], "without weight_ids, one more than w has matrices")
    segments = as_positive("the length of offsets", offsets.shape[0]) - 1
    for array in (call.lens, call.weight_ids):
        if array is not None:
            check_dtype(array, INDICES)
            check_shape(array, [segments], "one fewer than offsets")
    if on_gpu:
        check_served_count("the length of offsets", segments + 1, checks.MOST_ROWS)
    out = checks.check_result(x, w, call.out, call.out_dtype, plain_dtype, on_gpu)
    checks.check_weight(w, call.w.format, call.bias, on_gpu)
    return {"out": out}


def _reference(call: GroupedLinear[Tensor]) -> None:
    w, out = encoded(call.w), call.out
    x = values_of(encoded(call.x), reference.exact_dtype(call.x.data, w.data, out))
    if call.clears:
        out.zero_()
    for segment, (first, end) in enumerate(
        itertools.pairwise(call.offsets.clamp(0, len(out)).cummax(0).values.tolist())
    ):
        end = end if call.lens is None else min(end, first + max(int(call.lens[segment]), 0))
        matrix = segment if call.weight_ids is None else int(call.weight_ids[segment])
        if first < end and 0 <= matrix < len(w.data):
            out[first:end] = reference.multiply_by_matrix(x[first:end], w, matrix, call.bias)


def _steps(call: GroupedLinear[Array], steps: Steps) -> None:
    if call.out.size > 0:
        segments, epilogue = Segments(call.offsets, call.lens, call.weight_ids), Epilogue(clears=call.clears)
        launch_grouped_linear(
            encoded(call.x),
            encoded(call.w),
            call.bias,
            call.out,
            segments,
            epilogue,
            steps,
            batch_invariant=call.batch_invariant,
        )


def _ranges(call: GroupedLinear[Tensor]) -> Iterator[Range]:
    yield from offset_ranges("offsets", call.offsets, len(call.out))
    yield Range("lens", call.lens, 0, call.offsets.diff().clamp(min=0))
    yield Range("weight_ids", call.weight_ids, PADDING, len(call.w.data) - 1)


_OPERATOR = Operator(
    "grouped_linear", GroupedLinear, check=_check, reference=_reference, steps=_steps,
    names=checks.operand_names("x", "w"), ranges=_ranges,
)  # fmt: skip
