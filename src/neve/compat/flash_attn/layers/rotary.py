"""`flash_attn.layers.rotary`, which models import as soon as they find flash-attn."""

import torch
from torch import Tensor

import neve
from neve.compat.batches import owners
from neve.compat.flash import check_rotary_rows


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    least_offset = 0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    if least_offset < 0:
        raise ValueError(f"seqlen_offsets must be at least 0, not {least_offset}")
    check_rotary_rows("cos", cos, least_offset + (x.shape[1] if cu_seqlens is None else max_seqlen or 0))
    if cu_seqlens is None:
        starts = seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        positions = torch.arange(x.shape[1], device=x.device) + starts
    else:
        requests, places = owners(cu_seqlens, len(x))
        positions = places + (seqlen_offsets[requests] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    x = x if inplace else x.clone(memory_format=torch.contiguous_format)
    neve.rope_(x, None, cos, sin, positions=positions, interleaved=interleaved)
    return x
