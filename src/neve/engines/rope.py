"""The norms of q and k, RoPE and the cache write in one launch, for attention modules of Llama's form.

Both engines give such a module the same attributes.
"""

import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

import neve
from neve.engines.products import HALF
from neve.engines.start import START

# Classes are matched exactly, as a subclass may do anything. These rotate by a table and no more.
_ROTATIONS = ("RotaryEmbedding", "Llama3RotaryEmbedding", "YaRNScalingRotaryEmbedding")


def can_fuse(module: Any, classes: Collection[str]) -> bool:
    """`classes` are the modules and names of those whose `forward` is known."""
    if torch.typename(type(module)) not in classes:
        return False
    has_plain_norms = all(type(norm).__name__ == "RMSNorm" for norm in _norms(module))
    return type(module.rotary_emb).__name__ in _ROTATIONS and has_plain_norms and module.head_dim % 8 == 0


def take(module: Any, forward: Callable[..., Tensor], dtype: torch.dtype) -> None:
    if dtype not in HALF:
        return
    module.forward = types.MethodType(forward, module)
    qkv = module.rotary_emb.cos_sin_cache.new_zeros(1, module.q_size + 2 * module.kv_size, dtype=dtype)
    caches = qkv.new_zeros(2, 1, 1, module.kv_size // module.head_dim, module.head_dim)
    index = qkv.new_zeros(1, dtype=torch.int64)
    START.took("rope")
    START.will_call(("rope", dtype), lambda: rotate_and_append(module, qkv, index, caches[0], caches[1], index))


def heads_of(module: Any, qkv: Tensor) -> list[Tensor]:
    """Views of q, k and v, each as `[tokens, heads, head dim]`."""
    parts = qkv.split([module.q_size, module.kv_size, module.kv_size], -1)
    return [part.unflatten(-1, (-1, module.head_dim)) for part in parts]


def rotate_and_append(
    module: Any, qkv: Tensor, positions: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **options: Any
) -> None:
    """Updates the q and k in `qkv`."""
    (q, k, v), rotation = heads_of(module, qkv), module.rotary_emb
    cos, sin = rotation.cos_sin_cache.chunk(2, -1)
    if norms := _norms(module):
        options |= {"q_weight": norms[0].weight.data, "k_weight": norms[1].weight.data}
        options["eps"] = norms[0].variance_epsilon
    neve.rope_append_kv_(
        q, k, v, cos, sin, positions, k_cache, v_cache, slots, interleaved=not rotation.is_neox_style, **options
    )


def _norms(module: Any) -> tuple[Any, ...]:
    return (module.q_norm, module.k_norm) if hasattr(module, "q_norm") else ()
