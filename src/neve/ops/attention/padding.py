"""Serves head dims that the kernels do not take, for adapters whose interfaces take any."""

import torch.nn.functional as F
from torch import Tensor

from neve.runtime.arrays import VECTOR


def pad_head_dim(x: Tensor) -> Tensor:
    """x itself if the kernels take its rows. Otherwise a copy, whose added columns of zeros change no logit."""
    if missing := -x.shape[-1] % VECTOR:
        return F.pad(x, (0, missing)).contiguous()
    return x if x.stride(-1) == 1 else x.contiguous()
