"""Lets near token counts share one prepared call, as an engine's prompts bring new counts all the time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Buckets(NamedTuple):
    """An operator may have these if its launchers read the number of tokens from their tensors."""

    paths: Sequence[str]
    """The tensors that may have a row for each token. The first always has, if it is a matrix."""
    round_up: Callable[[int], int]
    """Gives the count whose checks and steps hold for a count."""


class Rounded(NamedTuple):
    signature: list[Any]
    tokens: int
    """The count before it was rounded."""
    slots: list[int]
    """The slots of the tensors whose rows were rounded."""


def round_signature(signature: Sequence[Any], slots: Sequence[int], round_up: Callable[[int], int]) -> Rounded | None:
    """None if the call must be prepared as it is."""
    first = signature[slots[0]]
    if type(first) is not tuple or type(first[0]) is not torch.Size or len(first[0]) != 2:
        return None
    tokens = first[0][0]
    rounded, bucket = Rounded(list(signature), tokens, []), round_up(tokens)
    for slot in slots:
        entry = signature[slot]
        rows = entry[0][0] if type(entry) is tuple and type(entry[0]) is torch.Size and entry[0] else None
        # Either the count is round already, or this tensor is wrong and would pass for right.
        if rows == bucket:
            return None
        if rows == tokens:
            rounded.signature[slot] = (torch.Size((bucket, *entry[0][1:])), *entry[1:])
            rounded.slots.append(slot)
    return rounded
