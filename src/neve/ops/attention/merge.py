"""Merges attention over two sets of keys."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.attention.kernels import MERGE_ATTENTION
from neve.ops.attention.reference import softmax
from neve.ops.kv_cache.checks import check_served_head_dim
from neve.runtime.arrays import VECTOR, Allocation, Array
from neve.runtime.checks import INT32_MAX, Outputs, check_dtype, check_float, check_served_count, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows, Strided
from neve.runtime.steps import Steps


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Gives attention over two disjoint sets of keys from attention over each.

    Args:
        out_a, out_b: `[..., head dim]`.
        lse_a, lse_b: `[...]`, natural logarithms in float32. A row whose LSE is -inf adds nothing, whatever it holds.

    Returns:
        The output and the LSE over all the keys.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for float64 or a head dim that is no multiple of 8.
    """
    out, lse = _OPERATOR(MergeAttention(out_a, lse_a, out_b, lse_b))
    return out, lse


class MergeAttention(NamedTuple, Generic[A]):
    out_a: Rows[A]
    lse_a: Strided[A]
    out_b: Rows[A]
    lse_b: Strided[A]
    out: Output[A] = None
    lse: Output[A] = None


def _check(call: MergeAttention[Array], on_gpu: bool) -> Outputs:
    out_a = call.out_a
    if out_a.ndim == 0:
        raise ValueError("out_a must be [..., head dim], not a scalar")
    check_float(out_a, on_gpu)
    check_dtype(call.out_b, [out_a.dtype])
    check_shape(call.out_b, out_a.shape, "that of out_a")
    for lse in (call.lse_a, call.lse_b):
        check_dtype(lse, ["float32"])
        check_shape(lse, out_a.shape[:-1], "that of out_a without its last dimension")
    if on_gpu:
        check_served_head_dim(out_a)
        check_served_count("the size of out_a", out_a.size, VECTOR * INT32_MAX)
    return {"out": Allocation(out_a.shape, out_a.dtype), "lse": Allocation(out_a.shape[:-1], "float32")}


def _reference(call: MergeAttention[Tensor]) -> None:
    dtype = torch.promote_types(call.out.dtype, torch.float32)
    lses = torch.stack([call.lse_a, call.lse_b], dim=-1).to(dtype)
    outs = torch.stack([call.out_a, call.out_b], dim=-2).to(dtype).masked_fill(lses.isneginf()[..., None], 0)
    weights, merged_lse = softmax(lses)
    call.out.copy_((weights[..., None] * outs).sum(-2))
    call.lse.copy_(merged_lse)


def _steps(call: MergeAttention[Array], steps: Steps) -> None:
    def in_three_axes(array: Array) -> Array:
        while array.ndim < 3:
            array = steps.with_axis(array, 0)
        return steps.flattened(array, array.ndim - 2)

    if call.out.size == 0:
        return
    arguments = {
        name: in_three_axes(steps.with_axis(array, array.ndim))
        if "lse" in name
        else in_three_axes(steps.in_vectors(array))
        for name, array in call._asdict().items()
    }
    steps.launch(MERGE_ATTENTION, {"dtype": call.out.dtype}, **arguments)


_OPERATOR = Operator("merge_attention", MergeAttention, check=_check, reference=_reference, steps=_steps)
