"""Lets `paged_attention` read keys that lie as in transformers' caches: a row for each request, padded on the left."""

from typing import Any

import torch
from torch import Tensor

import neve

PAGE_SIZE = 16


class Pages:
    """Where the keys of one kind of layer lie in their `[batch, capacity, heads, head dim]` buffers.

    A request's first key may be in any column. So the pages overlap: one starts at every token of the buffer.
    """

    def __init__(self, starts: Tensor, columns: int, capacity: int, window: int | None, indices: Tensor) -> None:
        """`columns` are in use, those before `starts` by padding. The step's `indices` `[2, batch]` are set here."""
        self.capacity, self.window, self.unread_layers = capacity, window, 0
        firsts = torch.arange(len(starts), device=starts.device) * capacity
        steps = torch.arange(0, capacity - PAGE_SIZE, PAGE_SIZE, device=starts.device)
        self._table = ((firsts + starts)[:, None] + steps).int()
        self.slots, self._lengths = indices.copy_(torch.stack([firsts + columns, columns + 1 - starts]))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any) -> Tensor:
        """q is `[batch, heads, head dim]`, and k and v are buffers, or what a layer has made of them."""
        self.unread_layers = max(0, self.unread_layers - 1)
        sizes = [size for size in (window, self.window) if size is not None]
        result: Tensor = neve.paged_attention(
            q, self._as_pages(k), self._as_pages(v), self._table, self._lengths,
            window=(min(sizes) - 1, None) if sizes else None, **options,
        )  # fmt: skip
        return result

    def _as_pages(self, x: Tensor) -> Tensor:
        if x.stride(3) != 1 or (len(x) > 1 and x.stride(0) != self.capacity * x.stride(1)):
            x = x.contiguous()
        shape = len(x) * self.capacity - PAGE_SIZE + 1, PAGE_SIZE, *x.shape[2:]
        return x.as_strided(shape, (x.stride(1), *x.stride()[1:]))


class StepOffset(int):
    """The `kv_offset` that a step's cache gives transformers, which passes it on to the function that makes masks."""

    pages: dict[int, Pages]
    """By their capacities, which all differ."""
