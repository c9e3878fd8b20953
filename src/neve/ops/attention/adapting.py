"""Brings heads and masks into forms that the kernels take, for adapters whose interfaces take any."""

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.runtime.arrays import VECTOR


def pad_head_dim(x: Tensor) -> Tensor:
    """x itself if the kernels take its rows. Otherwise a copy, whose added columns of zeros change no logit."""
    if missing := -x.shape[-1] % VECTOR:
        return F.pad(x, (0, missing)).contiguous()
    return x if x.stride(-1) == 1 else x.contiguous()


def served_mask(mask: Tensor | None, q: Tensor) -> Tensor | None:
    """The mask itself if the kernels take its dtype and strides, and otherwise a copy."""
    if mask is None:
        return None
    mask = mask if mask.dtype in (torch.bool, q.dtype, torch.float32) else mask.float()
    return mask if mask.stride(-1) == 1 else mask.contiguous()
