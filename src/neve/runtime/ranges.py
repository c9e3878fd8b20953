"""`NEVE_CHECK=1`: waits for the GPU before each call, and refuses indices that are out of range."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

PADDING = -1
"""The slot or id by which engines mark a padding token on purpose."""


class Range(NamedTuple):
    name: str
    values: Tensor | None
    lowest: int | Tensor
    highest: int | Tensor


def offset_ranges(name: str, offsets: Tensor | None, total: int) -> Iterator[Range]:
    """Offsets must not fall, but for the zeros with which engines pad them."""
    if offsets is not None:
        yield Range(name, offsets, offsets.cummax(0).values.masked_fill(offsets <= 0, 0).clamp(0, total), total)


def check_ranges(ranges: Iterable[Range]) -> None:
    for name, values, *limits in ranges:
        if values is None:
            continue
        lowest, highest = (torch.as_tensor(limit, device=values.device).expand(values.shape) for limit in limits)
        for place in map(tuple, ((values < lowest) | (values > highest)).nonzero()[:1].tolist()):
            raise ValueError(
                f"NEVE_CHECK: {name}{list(place)} is {int(values[place])}, but must be from {int(lowest[place])} to "
                f"{int(highest[place])}"
            )
