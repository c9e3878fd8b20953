"""FlashMLA's decoding and its sparse prefill. neve schedules within each call, so the metadata holds nothing."""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.batches import even_offsets, in_float8, whole_rows, widened
from neve.compat.refusals import refuse

_SCHEDULE_WORDS = 8


class FlashMLASchedMeta:
    """What later versions return in place of tensors."""


def get_mla_metadata(cache_seqlens: Tensor | None = None, *shape: Any, **options: Any) -> tuple[Any, Tensor | None]:
    """With lengths it returns tensors, which programs for the early versions copy into their graphs' buffers."""
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    return cache_seqlens.new_zeros(1, _SCHEDULE_WORDS), cache_seqlens.new_zeros(len(cache_seqlens) + 1)


def flash_mla_with_kvcache(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, cache_seqlens: Tensor | None, head_dim_v: int,
    tile_scheduler_metadata: Any = None, num_splits: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, *, is_fp8_kvcache: bool = False, indices: Tensor | None = None,
    attn_sink: Tensor | None = None, extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None, topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None, out: Tensor | None = None, descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    refuse(extra_k_cache=extra_k_cache, extra_indices_in_kvcache=extra_indices_in_kvcache)
    refuse(extra_topk_length=extra_topk_length)
    requests, queries, _, width = q.shape
    cache = _only_head(k_cache, "k_cache")
    if indices is not None:
        chosen = _shortened(indices, None if topk_length is None else topk_length[:, None]).flatten(0, 1)
        pages = _any_slot(cache, chosen)
    elif block_table is None or cache_seqlens is None:
        raise ValueError("without indices, block_table and cache_seqlens must be given")
    else:
        q_offsets = None if queries == 1 else even_offsets(requests, queries, q.device)
        table = whole_rows(block_table)
        pages = {"page_table": table, "kv_lens": cache_seqlens, "q_offsets": q_offsets, "causal": causal}
    if cache.itemsize == 1 and cache.shape[-1] != width:
        cache = cache.view(torch.uint8)
    elif in_float8(cache):
        pages["latent_scale"] = descale_k
    rows = q.flatten(0, 1)
    if in_float8(q):
        rows = widened(rows) if descale_q is None else (rows.float() * descale_q).bfloat16()
    scale = width**-0.5 if softmax_scale is None else softmax_scale
    written = None if out is None else out.view(requests * queries, *out.shape[2:])
    result, lse = _attend(rows, cache, head_dim_v, scale, attn_sink, written, pages)
    lse = lse.unflatten(0, (requests, queries)).mT.contiguous()
    return result.unflatten(0, (requests, queries)) if out is None else out, lse


def flash_mla_sparse_fwd(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512, attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None, out: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:  # fmt: skip
    """The second result would be each row's largest logit, which neve's kernel never finds."""
    cache, chosen = _only_head(kv, "kv")[None], _shortened(_only_head(indices, "indices"), topk_length)
    result, lse = _attend(q, cache, d_v, sm_scale, attn_sink, out, _any_slot(cache, chosen))
    return result, None, lse


def _only_head(x: Tensor, name: str) -> Tensor:
    if x.shape[-2] != 1:
        raise neve.UnsupportedError(f"{name} has {x.shape[-2]} KV heads, but latent attention has one")
    return x.squeeze(-2)


def _shortened(indices: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return indices
    return indices.where(torch.arange(indices.shape[-1], device=indices.device) < lengths[..., None], -1)


def _any_slot(cache: Tensor, slots: Tensor) -> dict[str, Any]:
    """One request that owns the whole cache, so that its positions are slots."""
    pages, page_size, _ = cache.shape
    return {
        "page_table": torch.arange(pages, dtype=torch.int32, device=cache.device)[None],
        "kv_lens": torch.full([1], pages * page_size, device=cache.device),
        "q_offsets": even_offsets(1, len(slots), cache.device), "indices": slots, "causal": False,
    }  # fmt: skip


def _attend(
    q: Tensor, cache: Tensor, width: int, scale: float, sink: Tensor | None, out: Tensor | None, pages: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """FlashMLA's sink scales the output, and is no part of the LSE."""
    caches = (cache, None) if cache.dtype == torch.uint8 else (cache[..., :width], cache[..., width:])
    result, lse = neve.mla_attention(
        q[..., :width], q[..., width:], *caches, **pages, scale=scale, out=out, return_lse=True
    )
    if sink is not None:
        result.mul_((lse - sink).sigmoid().masked_fill(lse.isneginf(), 0)[..., None])
    return result, lse
