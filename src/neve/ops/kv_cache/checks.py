"""What makes a KV cache and its scales sound. Needs no framework."""

from neve.build.errors import UnsupportedError
from neve.build.own import FP8, HALF
from neve.runtime.arrays import VECTOR, Array
from neve.runtime.checks import (
    FLOATS,
    INDICES,
    SMALLEST_NORMAL,
    as_float,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_served_dtype,
    check_shape,
)


def check_caches(k_cache: Array, v_cache: Array, rows: Array, on_gpu: bool) -> None:
    """`rows` are the queries that read the caches, or the keys that go into them."""
    check_dtype(rows, FLOATS)
    check_dtype(k_cache, [rows.dtype, *FP8])
    check_dtype(v_cache, [k_cache.dtype])
    for cache in (k_cache, v_cache):
        check_axes(cache, "pages", "page size", "KV heads", "head dim")
        if cache.shape[1] == 0 or cache.shape[2] == 0 or cache.shape[3] == 0:
            raise ValueError(f"{cache.name} has shape {list(cache.shape)}: only its number of pages may be 0")
    check_shape(v_cache, [*k_cache.shape[:3], v_cache.shape[3]], "that of k_cache, but for the head dim")
    if on_gpu:
        check_served_dtype(rows, HALF)
        check_served_head_dim(k_cache)
        check_served_head_dim(v_cache)
        check_served_pages(k_cache)


def check_page_table(
    q: Array, table: Array, kv_lens: Array, q_offsets: Array | None, page_offsets: Array | None, on_gpu: bool
) -> None:
    for indices in (table, kv_lens, q_offsets, page_offsets):
        if indices is not None:
            check_dtype(indices, INDICES)
    check_axes(kv_lens, "requests")
    tokens, requests = q.shape[0], kv_lens.shape[0]
    for offsets in (q_offsets, page_offsets):
        if offsets is not None:
            check_shape(offsets, [requests + 1], "one more than kv_lens")
    if q_offsets is None and tokens != requests:
        raise ValueError(
            f"{q.name} has {tokens} tokens and kv_lens {requests} requests: without q_offsets they must agree"
        )
    if page_offsets is not None:
        check_axes(table, "pages of all requests", hint=". With page_offsets it is a flat list")
    else:
        check_axes(table, "requests", "pages of a request", hint=". A flat list needs page_offsets")
        check_shape(table, [requests, table.shape[1]], "a row for each of kv_lens")
    if on_gpu:
        check_served_count("the last dimension of page_table", table.shape[-1])


def check_rows_in_16_bytes(cache: Array) -> None:
    if cache.shape[-1] * cache.itemsize % 16 or not cache.rows_start_on(16):
        raise UnsupportedError(f"on a GPU every row of {cache.name} must start and end on a multiple of 16 bytes")


def check_kv_scale(scale: Array | None, kv_heads: int, on_gpu: bool) -> None:
    if scale is not None:
        check_float(scale, on_gpu)
        if scale.shape not in ((), (1,)):
            check_shape(scale, [kv_heads], "one for each KV head, unless it is a scalar")


def kv_scale_constant(name: str, scale: float | None) -> float:
    return 1.0 if scale is None else as_float(name, scale, low=SMALLEST_NORMAL)


def check_served_pages(cache: Array) -> None:
    check_served_count(f"the number of pages in {cache.name}", cache.shape[0])
    check_served_count(f"the page size of {cache.name}", cache.shape[1])


def check_served_head_dim(array: Array) -> None:
    if array.shape[-1] % VECTOR != 0 or array.shape[-1] == 0:
        raise UnsupportedError(
            f"{array.name} has head dim {array.shape[-1]}; on a GPU it must be a multiple of {VECTOR}"
        )
