"""Writes new keys and values into a paged KV cache."""

import torch
from torch import Tensor

from neve.ops.attention import rules
from neve.ops.attention.kernels import APPEND_KV
from neve.ops.attention.kv_scale import KvScale, split_kv_scale
from neve.runtime import tensors
from neve.runtime.launch import find_launch
from neve.runtime.library import define_op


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
        k_cache, v_cache: `[pages, page size, KV heads, head dim]`, with any strides, in k's dtype or FP8.
        k, v: `[tokens, KV heads, head dim]`.
        slots: `[tokens]`. One out of range, such as -1, is skipped; a repeated one holds an unspecified value.
        k_scale, v_scale: what the values are divided by: a number, a scalar tensor or `[KV heads]`.
            FP8 saturates at its largest finite value.
    """
    k_scales, v_scales = split_kv_scale("k_scale", k_scale), split_kv_scale("v_scale", v_scale)
    arrays = tensors.describe(
        {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": slots},
        {"k_scale": k_scales.tensor, "v_scale": v_scales.tensor},
    )
    kernel = tensors.needs_kernel(k_cache)
    rules.check_append_kv(arrays, kernel)
    tensors.check_rows(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    tensors.check_writable(k_cache=k_cache, v_cache=v_cache)
    if kernel:
        tensors.check_aligned(k_cache=k_cache, v_cache=v_cache)
    _OP(k, v, slots, k_scales.tensor, v_scales.tensor, k_cache, v_cache, k_scales.constant, v_scales.constant)


def append_reference(
    k: Tensor, v: Tensor, slots: Tensor, k_scales: Tensor | None, v_scales: Tensor | None,
    k_cache: Tensor, v_cache: Tensor, k_scale: float, v_scale: float,
) -> None:  # fmt: skip
    pages, page_size = k_cache.shape[:2]
    slots = slots.long()
    wanted = (slots >= 0) & (slots < pages * page_size)
    slots = slots[wanted]
    dtype = torch.promote_types(k.dtype, torch.float32)
    for rows, cache, scale in ((k, k_cache, KvScale(k_scales, k_scale)), (v, v_cache, KvScale(v_scales, v_scale))):
        values = rows[wanted].to(dtype) / scale.per_head(dtype, k.device)
        if cache.itemsize == 1:
            # torch's cast does not saturate.
            largest = torch.finfo(cache.dtype).max
            values = values.clamp(-largest, largest)
        cache[slots // page_size, slots % page_size] = values.to(cache.dtype)


def _launch(
    k: Tensor, v: Tensor, slots: Tensor, k_scales: Tensor | None, v_scales: Tensor | None,
    k_cache: Tensor, v_cache: Tensor, k_scale: float, v_scale: float,
) -> None:  # fmt: skip
    if k.shape[0] == 0:
        return
    launch = find_launch(
        APPEND_KV, k.get_device(), dtype=tensors.dtype_name(k), cache_dtype=tensors.dtype_name(k_cache)
    )
    k, v = tensors.aligned(k), tensors.aligned(v)
    launch.function(k, v, slots, k_scales, v_scales, k_cache, v_cache, k_cache, v_cache, k_scale, v_scale)


_OP = define_op(
    "append_kv(Tensor k, Tensor v, Tensor slots, Tensor? k_scales, Tensor? v_scales, "
    "Tensor(a!) k_cache, Tensor(b!) v_cache, float k_scale, float v_scale) -> ()",
    cpu=append_reference,
    cuda=_launch,
)
