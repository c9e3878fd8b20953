"""Finds the samples that are packed end to end in the rows of a batch, which must not attend to each other."""

from typing import NamedTuple

import torch
from torch import Tensor

from neve.runtime.tensors import host_may_read
from neve.transformers.masks import Visibility


class Packing(NamedTuple):
    starts: Tensor
    """Bool `[batch, tokens]`, True at each sample's first token."""
    offsets: Tensor | None
    """The samples' offsets among all the batch's tokens, or None if a mask may also hide some keys."""

    def as_mask(self) -> Tensor:
        samples = self.starts.cumsum(-1)
        return (samples[:, :, None] == samples[:, None, :])[:, None]


def from_offsets(offsets: Tensor, batch: int, tokens: int, seen: Visibility) -> Packing:
    starts = torch.zeros(batch * tokens + 1, dtype=torch.bool, device=offsets.device)
    starts = starts.index_fill(0, offsets.long().clamp(0, batch * tokens), True)[:-1].view(batch, tokens)
    return Packing(starts, offsets if _hides_nothing(seen) else None)


def from_positions(position_ids: Tensor, batch: int, seen: Visibility) -> Packing | None:
    """A sample starts wherever a token that is no padding has position 0."""
    starts = (position_ids == 0).expand(batch, -1)
    if seen.mask is not None:
        starts = starts & seen.mask.expand(batch, 1, *[starts.shape[1]] * 2).diagonal(dim1=2, dim2=3)[:, 0]
    if host_may_read(starts) and not (starts.sum(-1) > 1).any():
        return None
    if not _hides_nothing(seen):
        return Packing(starts, None)
    flat = torch.cat([torch.ones_like(starts[:, :1]), starts[:, 1:]], 1).flatten()
    # The samples that the batch does not have are empty ones at its end.
    offsets = torch.arange(len(flat), device=flat.device).masked_fill(~flat, len(flat)).sort().values
    offsets = torch.nn.functional.pad(offsets, (0, 1), value=len(flat))
    return Packing(starts, offsets[: int(flat.sum()) + 1] if host_may_read(flat) else offsets)


def _hides_nothing(seen: Visibility) -> bool:
    mask = seen.mask
    return mask is None or (mask.dtype == torch.bool and host_may_read(mask) and bool(mask.all()))
