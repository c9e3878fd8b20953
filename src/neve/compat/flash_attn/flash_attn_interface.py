"""FlashAttention 2's functions. `s_aux`, for sinks, is the name that transformers looks for."""

from typing import Any

import torch
from torch import Tensor

from neve.compat import flash
from neve.compat.flash import WindowSize
from neve.compat.refusals import refuse, screen
from neve.ops.attention.gradients import differentiate

USE_TRITON_ROCM = False


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: WindowSize = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    refuse(dropout_p=dropout_p)
    results = flash.attend(
        q, k, v, softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=s_aux, return_lse=return_attn_probs, deterministic=deterministic,
    )  # fmt: skip
    return _with_probs(results) if return_attn_probs else results


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False, window_size: WindowSize = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False, return_attn_probs: bool = False,
    block_table: Tensor | None = None, *, s_aux: Tensor | None = None, seqused_k: Tensor | None = None,
    out: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, return_softmax_lse: bool = False, num_splits: int = 0, **others: Any,
) -> Any:  # fmt: skip
    """The keywords from `seqused_k` on are those of vLLM's copy."""
    refuse(dropout_p=dropout_p)
    screen(others, unused=("scheduler_metadata", "fa_version"), switches=())
    results = flash.attend_packed(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, max_seqlen_q, softmax_scale=softmax_scale,
        causal=causal, window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes, sinks=s_aux, out=out,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, batch_invariant=num_splits == 1,
        return_lse=return_attn_probs or return_softmax_lse, deterministic=deterministic,
    )  # fmt: skip
    return _with_probs(results) if return_attn_probs else results


def _with_probs(results: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Without dropout FlashAttention returns no probabilities either."""
    return *results, results[0].new_empty(0)


def _wrapped_flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """diffusers' context parallelism calls this and the next itself. The last result is the state of dropout."""
    window = window_size_left, window_size_right
    with torch.no_grad():
        results = flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, True)
    return *results, q.new_zeros(2, dtype=torch.int64)


def _wrapped_flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor, dk: Tensor, dv: Tensor,
    dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int, window_size_right: int, softcap: float,
    alibi_slopes: Tensor | None, deterministic: bool, rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    refuse(dropout_p=dropout_p)
    left, right = flash.window_sides((window_size_left, window_size_right))
    found = differentiate(
        q, k, v, out, softmax_lse.mT, dout, causal=causal, scale=softmax_scale, alibi_slopes=alibi_slopes,
        window_left=left, window_right=right, softcap=softcap, deterministic=deterministic,
    )  # fmt: skip
    for gradient, values in zip((dq, dk, dv), found, strict=True):
        gradient.copy_(values)
    return (dout.float() * out.float()).sum(-1).mT


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **options: Any) -> Any:
    return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *arguments, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *arguments, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **options: Any
) -> Any:
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(qkv[:, 0], qkv[:, 1], qkv[:, 2], *lengths, *arguments, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *arguments, **options)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: WindowSize = (-1, -1), softcap: float = 0.0,
    rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False, *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    return flash.attend_cache(
        q, k_cache, v_cache, k, v, cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx, page_table=block_table,
        rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved, causal=causal,
        window_size=window_size, softmax_scale=softmax_scale, softcap=softcap, alibi_slopes=alibi_slopes, sinks=s_aux,
        batch_invariant=num_splits == 1, return_lse=return_softmax_lse, cache_leftpad=cache_leftpad,
    )  # fmt: skip
