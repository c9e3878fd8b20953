"""flash_attn_jax's two functions. Needs no torch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

import neve.jax
from neve.runtime.arrays import VECTOR


def flash_mha(
    q: Array, k: Array, v: Array, softmax_scale: float | None = None, is_causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
) -> Array:  # fmt: skip
    return _attend(neve.jax.attention, q, k, v, softmax_scale, window_size, causal=is_causal)


def flash_mha_varlen(
    q: Array, k: Array, v: Array, seqlens_q: Array, seqlens_k: Array | None = None, seqused_k: Array | None = None,
    max_seqlen_q: int = -1, max_seqlen_k: int = -1, softmax_scale: float | None = None, is_causal: bool = False,
    window_size: Sequence[int] = (-1, -1), zero_tensors: bool = False, deterministic: bool = False,
) -> Array:  # fmt: skip
    """`seqlens_q` and `seqlens_k` are offsets. Rows that no request owns are always zeros."""
    return _attend(
        neve.jax.ragged_attention, q, k, v, softmax_scale, window_size, q_offsets=seqlens_q,
        kv_offsets=seqlens_q if seqlens_k is None else seqlens_k, kv_lens=seqused_k, causal=is_causal,
        deterministic=deterministic,
    )  # fmt: skip


def _attend(
    operator: Callable[..., Array], q: Array, k: Array, v: Array, scale: float | None, window_size: Sequence[int],
    **options: Any,
) -> Array:  # fmt: skip
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    window = tuple(None if side < 0 else side for side in window_size)
    padded = (jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % VECTOR)]) for x in (q, k, v))
    return operator(*padded, scale=scale, window=window, **options)[..., : v.shape[-1]]
