"""What a page table means, in plain PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from neve.runtime.ranges import Range, offset_ranges


def paged_requests(
    tokens: int, page_size: int, table: Tensor, kv_lens: Tensor | None, q_offsets: Tensor | None,
    page_offsets: Tensor | None,
) -> Iterator[tuple[slice, Tensor, int]]:  # fmt: skip
    """Each request's tokens, pages and number of keys, clamped as the kernels clamp them."""
    q_offsets = torch.arange(tokens + 1) if q_offsets is None else q_offsets
    starts = q_offsets.clamp(0, tokens).cummax(0).values.tolist()
    for number in range(len(starts) - 1):
        if page_offsets is None:
            own_pages = table[number]
        else:
            first, end = page_offsets[number : number + 2].clamp(min=0).tolist()
            own_pages = table[first:end]
        length = len(own_pages) * page_size
        if kv_lens is not None:
            length = min(max(int(kv_lens[number]), 0), length)
        yield slice(*starts[number : number + 2]), own_pages, length


def find_keys(keys: Tensor, own_pages: Tensor, pages: int, page_size: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Which of a request's keys lie in a page that is in range, and the pages and rows of those."""
    page = own_pages[keys // page_size].long()
    present = (page >= 0) & (page < pages)
    return present, (page[present], keys[present] % page_size)


def page_ranges(cache: Tensor, table: Tensor, kv_lens: Tensor, page_offsets: Tensor | None) -> Iterator[Range]:
    pages, page_size = cache.shape[:2]
    yield from offset_ranges("page_offsets", page_offsets, table.shape[-1])
    listed = table.shape[-1] if page_offsets is None else page_offsets.diff().clamp(min=0)
    yield Range("kv_lens", kv_lens, 0, listed * page_size)
    # Only the entries that a request's length reaches are read.
    places, used = torch.arange(table.shape[-1], device=table.device), -(-kv_lens[:, None] // page_size)
    if page_offsets is None:
        is_read = places < used
    else:
        is_read = ((places >= page_offsets[:-1, None]) & (places < page_offsets[:-1, None] + used)).any(0)
    yield Range("page_table", table.masked_fill(~is_read, 0), 0, max(pages - 1, 0))
