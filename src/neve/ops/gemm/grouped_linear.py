"""Products of segments of rows, each with a weight of its own."""

import itertools
from typing import Any

import torch
from torch import Tensor

from neve.ops.gemm import operand, rules
from neve.ops.gemm.grouped_launch import Finish, GroupedProduct, Rows
from neve.ops.quant.quantized import Quantized
from neve.runtime import tensors
from neve.runtime.operator import Function, Operator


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
    """`linear` of each segment of x `[rows, K]` with its matrix of w `[G, N, K]`.

    Args:
        offsets: `[segments + 1]`; segment s is the rows from `offsets[s]` to `offsets[s + 1]`.
        lens: `[segments]`; only so many of a segment's first rows count.
        weight_ids: `[segments]`, by default 0, 1, 2... A segment whose id is out of range is skipped.
        bias: `[N]` or `[G, N]`.
        batch_invariant: holds in any case: a row's bits do not depend on the others.
        out: its rows that no segment owns are left as they are. Without it, they are zeros.
    """
    parts, encodings = operand.parts_of(x, w)
    options = encodings, tensors.optional_dtype_name("out_dtype", out_dtype)
    result: Tensor = _OPERATOR.run([*parts, bias, offsets, lens, weight_ids, out], options)[-1]
    return result


def _reference(*arguments: Any) -> None:
    x, w, bias, offsets, lens, weight_ids, out, clears = operand.split_arguments(arguments, 2, 5)
    values, ends = (
        x.values(operand.exact_dtype(x.data, w.data, out)),
        offsets.clamp(0, len(out)).cummax(0).values.tolist(),
    )
    if clears:
        out.zero_()
    for segment, (first, end) in enumerate(itertools.pairwise(ends)):
        end = end if lens is None else min(end, first + max(int(lens[segment]), 0))
        matrix = segment if weight_ids is None else int(weight_ids[segment])
        if first < end and 0 <= matrix < len(w.data):
            out[first:end] = operand.multiply(values[first:end], w, matrix, bias)


def _find(*arguments: Any) -> Function:
    x, w, _, offsets, _, _, out, _ = operand.split_arguments(arguments, 2, 5)
    if out.numel() == 0:
        return lambda *_: None
    product = GroupedProduct(x, w, out.dtype, len(out), len(offsets) - 1)

    def run(*arguments: Any) -> None:
        x, w, bias, *segments, out, clears = operand.split_arguments(arguments, 2, 5)
        product(x, w, bias, out, Rows(*segments), Finish(clears=clears))

    return run


_OPERATOR = Operator(
    "grouped_linear",
    inputs=(*operand.tensor_names("x", "w"), "bias", "offsets", "lens", "weight_ids"),
    outputs=("out",),
    required=("x", "w", "offsets"),
    strided=("x.scale", "w.scale", "bias", "offsets", "lens", "weight_ids"),
    constants=f"{operand.schema('x', 'w')}, bool clears",
    plan=rules.plan_grouped_linear,
    reference=_reference,
    find=_find,
)
