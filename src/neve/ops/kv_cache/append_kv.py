"""Writes new keys and values into a paged KV cache."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.kv_cache.checks import check_caches, check_kv_scale, kv_scale_constant
from neve.ops.kv_cache.kernels import APPEND_KV
from neve.ops.kv_cache.scales import scale_of_heads, split_scale
from neve.runtime.arrays import Array
from neve.runtime.checks import INDICES, Outputs, check_axes, check_dtype, check_in_vectors, check_shape
from neve.runtime.operator import Operator
from neve.runtime.ranges import PADDING, Range
from neve.runtime.records import A, Rows, Strided, Updated
from neve.runtime.steps import Steps

SCALE_NAMES = {"k_scales": "k_scale", "v_scales": "v_scale"}


def append_kv_(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Writes each token's key and value to its slot, which is `page * page size + offset`.

    Args:
        k_cache, v_cache: `[pages, page size, KV heads, head dim]`, in k's dtype or FP8. Only the last dimension must
            be contiguous.
        k, v: `[tokens, KV heads, head dim]`.
        slots: `[tokens]`. One out of range, such as -1, is skipped. One that is repeated holds parts of its tokens.
        k_scale, v_scale: what the values are divided by: a number, a scalar tensor or `[KV heads]`.
            FP8 saturates at its largest finite value.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other, or the caches overlap.
        UnsupportedError: on a GPU, unless k is bfloat16 or float16, and the caches' rows are multiples of 8 elements
            that start on such a multiple.
    """
    (k_scales, k_constant), (v_scales, v_constant) = split_scale(k_scale), split_scale(v_scale)
    _OPERATOR(AppendKv(k_cache, v_cache, k, v, slots, k_scales, v_scales, k_constant, v_constant))


class AppendKv(NamedTuple, Generic[A]):
    k_cache: Updated[A]
    v_cache: Updated[A]
    k: Rows[A]
    v: Rows[A]
    slots: Strided[A]
    k_scales: Strided[A] | None
    v_scales: Strided[A] | None
    k_scale: float | None
    v_scale: float | None


def check_append(call: AppendKv[Array], on_gpu: bool) -> None:
    k, v = call.k, call.v
    check_axes(k, "tokens", "KV heads", "head dim")
    check_caches(call.k_cache, call.v_cache, k, on_gpu)
    for name, tensor, constant in (("k_scale", call.k_scales, call.k_scale), ("v_scale", call.v_scales, call.v_scale)):
        check_kv_scale(tensor, call.k_cache.shape[2], on_gpu)
        kv_scale_constant(name, constant)
    check_dtype(v, [k.dtype])
    check_dtype(call.slots, INDICES)
    tokens = k.shape[0]
    check_shape(k, [tokens, *call.k_cache.shape[2:]], "k_cache's heads and head dim")
    check_shape(v, [tokens, *call.v_cache.shape[2:]], "k's tokens, and v_cache's heads and head dim")
    check_shape(call.slots, [tokens], "one for each token of k")


def append_reference(call: AppendKv[Tensor]) -> None:
    pages, page_size = call.k_cache.shape[:2]
    slots = call.slots.long()
    wanted = (slots >= 0) & (slots < pages * page_size)
    slots = slots[wanted]
    for rows, cache, scales, constant in (
        (call.k, call.k_cache, call.k_scales, call.k_scale),
        (call.v, call.v_cache, call.v_scales, call.v_scale),
    ):
        values = rows[wanted].to(torch.promote_types(rows.dtype, torch.float32))
        values = values / scale_of_heads(scales, constant, values)
        if cache.itemsize == 1:  # torch's cast does not saturate.
            values = values.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
        cache[slots // page_size, slots % page_size] = values.to(cache.dtype)


def append_ranges(call: AppendKv[Tensor]) -> Iterator[Range]:
    yield Range("slots", call.slots, PADDING, call.k_cache.shape[0] * call.k_cache.shape[1] - 1)


def _check(call: AppendKv[Array], on_gpu: bool) -> Outputs:
    check_append(call, on_gpu)
    if on_gpu:
        check_in_vectors(call.k_cache)
        check_in_vectors(call.v_cache)
    return {}


def append_steps(call: AppendKv[Array], steps: Steps) -> None:
    if call.k.size == 0:
        return
    steps.launch(
        APPEND_KV, {"dtype": call.k.dtype, "cache_dtype": call.k_cache.dtype},
        k=steps.in_vectors(call.k), v=steps.in_vectors(call.v), slots=call.slots, k_cache=call.k_cache,
        v_cache=call.v_cache, k_scales=call.k_scales, v_scales=call.v_scales, k_scale=call.k_scale or 1.0,
        v_scale=call.v_scale or 1.0,
    )  # fmt: skip


_OPERATOR = Operator(
    "append_kv", AppendKv, check=_check, reference=append_reference, steps=append_steps, names=SCALE_NAMES,
    ranges=append_ranges,
)  # fmt: skip
