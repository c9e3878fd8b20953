"""FlashAttention 3's interface. `s_aux`, for sinks, is the name that transformers looks for."""

import functools
from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat import flash
from neve.compat.flash import WindowSize
from neve.ops.attention.adapting import pad_head_dim


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
    *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    return flash.attend(
        q, k, v, qv=qv, softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, sinks=s_aux, batch_invariant=num_splits == 1,
        return_lse=return_attn_probs, deterministic=deterministic, attention_chunk=attention_chunk,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`qkv` is `[batch, tokens, 3, heads, D]`, or `[batch, tokens, all heads, D]` with `num_heads_q`."""
    if qkv.dim() == 5:
        q, k, v = qkv.unbind(2)
    elif num_heads_q is None:
        raise ValueError(f"a qkv of shape {list(qkv.shape)} needs num_heads_q")
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1), attention_chunk: int | None = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
    *, s_aux: Tensor | None = None, page_table: Tensor | None = None, out: Tensor | None = None,
) -> Any:  # fmt: skip
    return flash.attend_packed(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, max_seqlen_q, qv=qv, softmax_scale=softmax_scale,
        causal=causal, window_size=window_size, softcap=softcap, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, sinks=s_aux, batch_invariant=num_splits == 1, return_lse=return_attn_probs,
        deterministic=deterministic, attention_chunk=attention_chunk, seqused_q=seqused_q, out=out,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: WindowSize = (-1, -1),
    attention_chunk: int | None = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None, num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
    return_softmax_lse: bool = False, *, s_aux: Tensor | None = None, out: Tensor | None = None,
) -> Any:  # fmt: skip
    return flash.attend_cache(
        q, k_cache, v_cache, k, v, qv=qv, cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx,
        page_table=page_table, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
        rotary_seqlens=rotary_seqlens, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new,
        max_seqlen_q=max_seqlen_q, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, causal=causal,
        window_size=window_size, softmax_scale=softmax_scale, softcap=softcap, sinks=s_aux,
        batch_invariant=num_splits == 1, return_lse=return_softmax_lse, attention_chunk=attention_chunk, out=out,
        cache_leftpad=cache_leftpad,
    )  # fmt: skip


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges the results of attention over parts of the keys, which come first in both tensors."""
    parts = zip(pad_head_dim(out_partial), lse_partial.contiguous(), strict=True)
    merged, lse = functools.reduce(lambda first, second: neve.merge_attention(*first, *second), parts)
    merged = merged[..., : out_partial.shape[-1]].masked_fill(lse.isneginf()[..., None], 0)
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(*arguments: Any, **options: Any) -> None:
    """neve's kernels schedule themselves."""
