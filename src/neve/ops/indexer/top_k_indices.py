"""The choice of keys in sparse attention."""

import math
from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.indexer.kernels import TOP_K_INDICES
from neve.ops.indexer.seen import MOST_KEYS, check_seen, seen_keys
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs, as_count, check_axes, check_float, check_served_count, index_output
from neve.runtime.operator import Operator
from neve.runtime.ranges import Range
from neve.runtime.records import A, Rows, Strided, StridedOutput
from neve.runtime.steps import Steps

# The kernel cuts no row that is this short, nor for a larger k.
_LONGEST_WHOLE_ROW, _LARGEST_CUT_K = 24576, 4096
_BLOCKS_FOR_AN_SM = 2


def top_k_indices(
    scores: Tensor, k: int, *, lens: Tensor | None = None, starts: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """The columns of each row's k largest scores, exactly. Of equal scores the earliest win.

    Args:
        scores: `[rows, columns]`. A score of -inf is never chosen, and NaN counts as the largest.
        k: how many to choose. It may exceed the columns.
        lens, starts: `[rows]`. Only the columns from `starts` up to `lens` are read; both are clamped to the row.
        out: where to write, as int32 or int64.

    Returns:
        int32 `[rows, k]`: the chosen columns in rising order, and then -1 where a row has fewer than k.

    Raises:
        ValueError, TypeError: if k is negative, or the tensors do not fit each other.
        UnsupportedError: on a GPU, for float64, or for 2^30 columns or more.
    """
    chosen: Tensor = _OPERATOR(TopKIndices(scores, k, lens, starts, out))[0]
    return chosen


class TopKIndices(NamedTuple, Generic[A]):
    scores: Rows[A]
    k: int
    lens: Strided[A] | None
    starts: Strided[A] | None
    out: StridedOutput[A] = None


def _check(call: TopKIndices[Array], on_gpu: bool) -> Outputs:
    check_axes(call.scores, "rows", "columns")
    check_float(call.scores, on_gpu)
    rows, columns = call.scores.shape
    check_seen(call.starts, call.lens, rows, "one for each row of scores")
    shape = rows, as_count("k", call.k)
    if on_gpu:
        check_served_count("the number of rows in scores", rows)
        check_served_count("the number of columns in scores", columns, MOST_KEYS)
        check_served_count("k", call.k, MOST_KEYS)
    return {"out": Allocation(shape, "int32") if call.out is None else index_output(call.out, shape)}


def _reference(call: TopKIndices[Tensor]) -> None:
    width = call.scores.shape[1]
    seen = seen_keys(call.starts, call.lens, torch.arange(width, device=call.scores.device))
    scores, columns = (x[:, : call.k] for x in call.scores.where(seen, -torch.inf).sort(descending=True, stable=True))
    columns = columns.masked_fill(scores.isneginf(), width).sort().values
    call.out.fill_(-1)[:, :width] = columns.masked_fill(columns == width, -1)


def _steps(call: TopKIndices[Array], steps: Steps) -> None:
    if call.out.size == 0:
        return
    (rows, columns), k = call.scores.shape, call.k
    parts = min(math.isqrt(columns // k), _BLOCKS_FOR_AN_SM * steps.gpu.sm_count // rows)
    finalists = finalist_columns = None
    if parts > 1 and columns > _LONGEST_WHOLE_ROW and k <= _LARGEST_CUT_K:
        finalists, finalist_columns = (steps.empty((rows, parts, k), dtype) for dtype in (call.scores.dtype, "int32"))
    steps.launch(
        TOP_K_INDICES, {"dtype": call.scores.dtype}, scores=call.scores, starts=call.starts, lens=call.lens,
        out=call.out, finalists=finalists, finalist_columns=finalist_columns,
    )  # fmt: skip


def _ranges(call: TopKIndices[Tensor]) -> Iterator[Range]:
    yield Range("lens", call.lens, 0, call.scores.shape[1])
    yield Range("starts", call.starts, 0, call.scores.shape[1])


_OPERATOR = Operator("top_k_indices", TopKIndices, check=_check, reference=_reference, steps=_steps, ranges=_ranges)
