"""`flashinfer.rope`"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.batches import owners


def in_heads(name: str, x: Tensor, head_size: int) -> Tensor:
    """A view as `[tokens, heads, head size]`, of that shape or of `[tokens, heads * head size]`."""
    if x.dim() not in (2, 3) or x.shape[-1] % head_size != 0 or (x.dim() == 3 and x.shape[-1] != head_size):
        raise ValueError(f"{name} must hold tokens of whole heads of {head_size}, but its shape is {list(x.shape)}")
    return x if x.dim() == 3 else x.view(len(x), x.shape[1] // head_size, head_size)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    cos, sin = cos_sin_cache.chunk(2, -1)
    q, k = in_heads("query", query, head_size), in_heads("key", key, head_size)
    neve.rope_(q, k, cos, sin, positions=positions, interleaved=not is_neox)


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor]:
    query, key = query.clone(), key.clone()
    apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, cos_sin_cache, is_neox)
    return query, key


def apply_rope_pos_ids_inplace(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 1, rope_theta: float = 1e4,
) -> None:  # fmt: skip
    _rotate(q, k, pos_ids, _frequencies(q, rotary_dim, rope_theta) / rope_scale, interleave)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1, high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:  # fmt: skip
    frequencies = _frequencies(q, rotary_dim, rope_theta)
    turns = frequencies * (old_context_len / math.tau)
    unscaled = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0, 1)
    _rotate(q, k, pos_ids, torch.lerp(frequencies / rope_scale, frequencies, unscaled), interleave)


def _frequencies(q: Tensor, rotary_dim: int | None, theta: float) -> Tensor:
    width = q.shape[-1] if rotary_dim is None else rotary_dim
    return torch.pow(theta, torch.arange(0, width, 2, dtype=torch.float64, device=q.device) / -width)


def _rotate(q: Tensor, k: Tensor, positions: Tensor, frequencies: Tensor, interleaved: bool) -> None:
    angles = positions[:, None] * frequencies
    neve.rope_(q, k, angles.cos().float(), angles.sin().float(), interleaved=interleaved)


def _by_offsets(rotate: Callable[..., None]) -> Callable[..., None]:
    def by_offsets(q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, *arguments: Any, **options: Any) -> None:
        requests, places = owners(indptr, len(q))
        rotate(q, k, offsets[requests] + places, *arguments, **options)

    return by_offsets


def _on_copies(rotate: Callable[..., None]) -> Callable[..., tuple[Tensor, Tensor]]:
    def on_copies(q: Tensor, k: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        q, k = q.clone(), k.clone()
        rotate(q, k, *arguments, **options)
        return q, k

    return on_copies


apply_rope_inplace = _by_offsets(apply_rope_pos_ids_inplace)
apply_llama31_rope_inplace = _by_offsets(apply_llama31_rope_pos_ids_inplace)
apply_rope = _on_copies(apply_rope_inplace)
apply_rope_pos_ids = _on_copies(apply_rope_pos_ids_inplace)
apply_llama31_rope = _on_copies(apply_llama31_rope_inplace)
apply_llama31_rope_pos_ids = _on_copies(apply_llama31_rope_pos_ids_inplace)
