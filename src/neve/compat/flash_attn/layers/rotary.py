"""`flash_attn.layers.rotary`, which models import as soon as they find flash-attn."""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.batches import owners, widened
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
    cos, sin = widened(cos), widened(sin)
    if not (torch.is_grad_enabled() and (x.requires_grad or cos.requires_grad or sin.requires_grad)):
        return _rotate(x, cos, sin, positions, interleaved, inplace)
    result: Tensor = _Rotation.apply(x, cos.detach(), sin.detach(), positions, interleaved, inplace)  # type: ignore[no-untyped-call]
    return result


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool, inplace: bool) -> Tensor:
    x = x if inplace else x.clone(memory_format=torch.contiguous_format)
    neve.rope_(x, None, cos, sin, positions=positions, interleaved=interleaved)
    return x


class _Rotation(torch.autograd.Function):
    """x's gradient is the opposite rotation. As in flash-attn, the tables get none."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool, inplace: bool
    ) -> Tensor:
        ctx.save_for_backward(cos, sin, positions)
        ctx.interleaved = interleaved
        if inplace:
            ctx.mark_dirty(x)
        return _rotate(x, cos, sin, positions, interleaved, inplace)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, positions = ctx.saved_tensors
        return _rotate(gradient, cos, -sin, positions, ctx.interleaved, False), None, None, None, None, None
