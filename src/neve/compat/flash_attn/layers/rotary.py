"""`flash_attn.layers.rotary`, which models import as soon as they find flash-attn."""

import torch
from torch import Tensor

import neve
from neve.compat.batches import owners


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    if cu_seqlens is None:
        starts = seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        positions = torch.arange(x.shape[1], device=x.device) + starts
    else:
        requests, places = owners(cu_seqlens, len(x))
        positions = places + (seqlen_offsets[requests] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    x = x if inplace else x.clone(memory_format=torch.contiguous_format)
    neve.rope_(x, None, cos, sin, positions=positions, interleaved=interleaved)
    return x
