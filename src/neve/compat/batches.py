"""Index arithmetic on packed batches. All of it stays on the device."""

import torch
from torch import Tensor


def even_offsets(requests: int, length: int, device: torch.device) -> Tensor:
    if length == 0:
        return torch.zeros(requests + 1, dtype=torch.int32, device=device)
    return torch.arange(0, requests * length + 1, length, dtype=torch.int32, device=device)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def owners(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's request, and its place in that. Tokens past the end count as the last request's."""
    places = torch.arange(tokens, dtype=offsets.dtype, device=offsets.device)
    requests = torch.searchsorted(offsets[1:-1].contiguous(), places, right=True)
    return requests, places - offsets[requests]


def look_up(table: Tensor, places: Tensor) -> Tensor:
    """`table[places]`, with -1 for a place out of range, where torch would stop the GPU."""
    if len(table) == 0:
        return torch.full_like(places, -1)
    inside = places.clamp(0, len(table) - 1)
    return table[inside].masked_fill(inside != places, -1)


def slots_of(page_table: Tensor, requests: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """Each position's place in the cache, or -1 beyond its request's pages."""
    columns = positions // page_size
    inside = columns.clamp(0, page_table.shape[1] - 1)
    return (page_table[requests, inside].long() * page_size + positions % page_size).masked_fill(inside != columns, -1)


def whole_rows(page_table: Tensor) -> Tensor:
    """The table of which this may be only the first columns, for the peers that know no width but the rows' stride.

    SGLang relies on that: it captures a graph with one column, and replays it with requests of any length.
    """
    if page_table.dim() != 2 or page_table.stride(1) != 1 or page_table.stride(0) <= page_table.shape[1]:
        return page_table
    rows, stride = len(page_table), page_table.stride(0)
    last_row = int(page_table.storage_offset()) + (rows - 1) * stride
    stored = page_table.untyped_storage().nbytes() // page_table.itemsize
    return page_table.as_strided((rows, min(stride, stored - last_row)), (stride, 1))


def in_float8(x: Tensor) -> bool:
    return x.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def widened(x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """FP8 in a 16-bit type, which holds it exactly."""
    return x.to(dtype) if in_float8(x) else x
