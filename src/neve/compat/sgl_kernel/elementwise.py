"""`sgl_kernel.elementwise`"""

from dataclasses import dataclass

from torch import Tensor

import neve
from neve.compat.flashinfer import rope
from neve.compat.refusals import refuse


@dataclass
class FusedSetKVBufferArg:
    value: Tensor
    k_buffer: Tensor
    v_buffer: Tensor
    k_scale: float | None
    v_scale: float | None
    cache_loc: Tensor


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True,
    fused_set_kv_buffer_arg: FusedSetKVBufferArg | None = None, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    if (store := fused_set_kv_buffer_arg) is None:
        rope.apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, cos_sin_cache, is_neox)
        return
    refuse(k_scale=store.k_scale, v_scale=store.v_scale)
    tensors = {"query": query, "key": key, "value": store.value, "k_buffer": store.k_buffer, "v_buffer": store.v_buffer}
    q, k, v, k_cache, v_cache = (rope.in_heads(name, x, head_size) for name, x in tensors.items())
    cos, sin = cos_sin_cache.chunk(2, -1)
    neve.rope_append_kv_(
        q, k, v, cos, sin, positions, k_cache[:, None], v_cache[:, None], store.cache_loc, interleaved=not is_neox
    )


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """`positions` may be `[batch, tokens]`, and the rest of q's and k's shape is their heads."""
    q, k = (x if x is None else x.view(positions.numel(), -1, head_size) for x in (query, key))
    assert q is not None
    cos, sin = cos_sin_cache.chunk(2, -1)
    neve.rope_(q, k, cos, sin, positions=positions.flatten(), interleaved=not is_neox)
