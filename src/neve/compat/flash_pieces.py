"""FlashAttention 3's `attention_chunk` and `seqused_q`, as more and shorter requests. All of it stays on the device.

A query sees only its own chunk of the keys, so each chunk is a request. The unused queries are one without keys.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from neve.compat.batches import slots_of
from neve.runtime.arrays import ceil_div


class Pieces(NamedTuple):
    q_offsets: Tensor
    first_keys: Tensor
    """`[requests, pieces]`, counted from each request's first."""
    kv_lens: Tensor

    def kv_offsets(self, offsets: Tensor) -> Tensor:
        return _flat_offsets(offsets[:-1, None] + self.first_keys, offsets)

    def pages(self, page_table: Tensor, k: Tensor, v: Tensor, chunk: int) -> tuple[Tensor, Tensor, Tensor]:
        """The pieces' table and the caches, in pages so small that each chunk starts on one."""
        return pages_from(self.first_keys, page_table, k, v, page_size=math.gcd(chunk, k.shape[1]), most_keys=chunk)


def pages_from(
    first_keys: Tensor, page_table: Tensor, k: Tensor, v: Tensor, *, page_size: int, most_keys: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """The caches in smaller pages, and a table with a row for each of `first_keys`, which is `[requests, pieces]`."""
    room = page_table.shape[1] * k.shape[1]
    positions = first_keys[..., None] + torch.arange(0, min(most_keys or room, room), page_size, device=k.device)
    requests = torch.arange(len(page_table), device=k.device)[:, None, None]
    table = slots_of(page_table, requests, positions, k.shape[1]).flatten(0, 1) // page_size
    return table, k.reshape(-1, page_size, *k.shape[2:]), v.reshape(-1, page_size, *v.shape[2:])


def cut_into_pieces(q_offsets: Tensor, q_lens: Tensor | None, kv_lens: Tensor, chunk: int, most_queries: int) -> Pieces:
    """With a `chunk` of 0, only the unused queries are cut off."""
    whole = q_offsets.diff()
    queries, keys = (whole if q_lens is None else q_lens.clamp(min=0).minimum(whole))[:, None], kv_lens[:, None]
    first_position = keys - queries
    if chunk:
        steps = torch.arange(ceil_div(most_queries, chunk) + 2, device=keys.device)
        starts = ((first_position // chunk + steps) * chunk).minimum(keys)
    else:
        starts = torch.cat([first_position.clamp(max=0), keys], 1)
    first_keys, first_queries = starts.clamp(min=0), (starts - first_position).clamp(min=0)
    lens = first_keys.diff(append=keys).flatten()
    return Pieces(_flat_offsets(q_offsets[:-1, None] + first_queries, q_offsets), first_keys, lens)


def _flat_offsets(starts: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat([starts.flatten(), offsets[-1:]])
