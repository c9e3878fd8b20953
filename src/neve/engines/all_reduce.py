"""Sums over the ranks of tensor parallelism."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

import neve
from neve.engines.products import HALF
from neve.engines.start import START

# Beyond this NCCL's ring has the better bandwidth.
_MOST_BYTES = 8 << 20


def take(owner: Any, group: dist.ProcessGroup) -> None:
    """Replaces `owner.all_reduce(x)` for what neve's kernels serve. All the ranks of `group` must call this."""
    if group.size() == 1:
        return
    communicator, theirs = neve.Communicator(group, max_bytes=_MOST_BYTES), owner.all_reduce
    if communicator.fallback_reason:
        communicator.close()
        return

    def all_reduce(x: Tensor) -> Tensor:
        is_served = x.dtype in HALF and x.numel() * x.itemsize <= _MOST_BYTES
        result: Tensor = communicator.all_reduce(x) if is_served else theirs(x)
        return result

    owner.all_reduce = all_reduce
    START.took("all_reduce")
