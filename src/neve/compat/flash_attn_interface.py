"""FlashAttention 3's interface. `s_aux`, for sinks, is the name that transformers looks for."""

from typing import Any

from torch import Tensor

from neve.compat import flash
from neve.compat.flash import WindowSize
from neve.compat.refusals import refuse


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
    *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    refuse(attention_chunk=attention_chunk)
    return flash.attend(
        q, k, v, qv=qv, softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, sinks=s_aux, batch_invariant=num_splits == 1,
        return_lse=return_attn_probs, deterministic=deterministic,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1), attention_chunk: int | None = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
    *, s_aux: Tensor | None = None, page_table: Tensor | None = None,
) -> Any:  # fmt: skip
    refuse(seqused_q=seqused_q, attention_chunk=attention_chunk)
    return flash.attend_packed(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, max_seqlen_q, qv=qv, softmax_scale=softmax_scale,
        causal=causal, window_size=window_size, softcap=softcap, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, sinks=s_aux, batch_invariant=num_splits == 1, return_lse=return_attn_probs,
        deterministic=deterministic,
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
    return_softmax_lse: bool = False, *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    refuse(cache_leftpad=cache_leftpad, attention_chunk=attention_chunk)
    return flash.attend_cache(
        q, k_cache, v_cache, k, v, qv=qv, cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx,
        page_table=page_table, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
        rotary_seqlens=rotary_seqlens, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new,
        max_seqlen_q=max_seqlen_q, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, causal=causal,
        window_size=window_size, softmax_scale=softmax_scale, softcap=softcap, sinks=s_aux,
        batch_invariant=num_splits == 1, return_lse=return_softmax_lse,
    )  # fmt: skip


def get_scheduler_metadata(*arguments: Any, **options: Any) -> None:
    """neve's kernels schedule themselves."""
