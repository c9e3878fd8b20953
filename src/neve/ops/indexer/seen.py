"""The keys that each query sees, where the caller lists them."""

import torch
from torch import Tensor

from neve.runtime.arrays import Array
from neve.runtime.checks import INDICES, check_dtype, check_shape

MOST_KEYS = 2**30 - 1


def check_seen(starts: Array | None, lens: Array | None, rows: int, reason: str) -> None:
    for limits in (starts, lens):
        if limits is not None:
            check_dtype(limits, INDICES)
            check_shape(limits, [rows], reason)


def seen_keys(starts: Tensor | None, lens: Tensor | None, keys: Tensor) -> Tensor:
    """Whether each row sees each of the keys, in a shape that broadcasts to [rows, keys]."""
    seen = torch.ones_like(keys, dtype=torch.bool)[None]
    seen = seen if starts is None else seen & (keys >= starts[:, None])
    return seen if lens is None else seen & (keys < lens[:, None])
