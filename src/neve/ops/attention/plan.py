"""The attention operators' argument rules, and the choice of variant and launch sizes. Needs no framework."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from neve.build.errors import UnsupportedError
from neve.ops.attention.kernels import FP8, HALF, HEAD_DIMS, MERGE_DTYPES
from neve.runtime.rules import (
    FLOATS,
    INDICES,
    INT32_MAX,
    Array,
    as_count,
    as_float,
    check_axes,
    check_dtype,
    check_served_count,
    check_served_dtype,
    check_shape,
)

Arrays = Mapping[str, Array]
Window = tuple[int | None, int | None]

OPEN_WINDOW = 2**30 - 1
MAX_QUERY_ROWS = 2**28
_SMALLEST_NORMAL = 1.2e-38

# These agree with paged_problem.cuh.
_PIECE_ROWS = 64
_INVARIANT_SPLIT_QUERIES = 8
_INVARIANT_PIECES = 16
_PARTIAL_TAIL = 8
_TASK_WORDS = 8


def check_paged_attention(arrays: Arrays, kernel: bool) -> None:
    """`kernel` adds the limits of the GPU's kernels to what makes a call sound."""
    q, k_cache, v_cache, kv_lens = arrays["q"], arrays["k_cache"], arrays["v_cache"], arrays["kv_lens"]
    check_axes(q, "tokens", "heads", "head dim")
    _check_caches(arrays, q, kernel)
    tokens, heads, width = q.shape
    kv_heads = k_cache.shape[2]
    if width != k_cache.shape[3]:
        raise ValueError(f"q has head dim {width}, but k_cache has {k_cache.shape[3]}")
    if heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q has {heads} heads, which is not a positive multiple of k_cache's {kv_heads}")

    check_axes(kv_lens, "requests")
    requests = kv_lens.shape[0]
    for name in ("page_table", "kv_lens", "q_offsets", "page_offsets"):
        if name in arrays:
            check_dtype(arrays[name], INDICES)
    for name in ("q_offsets", "page_offsets"):
        if name in arrays:
            check_shape(arrays[name], [requests + 1], "one more than kv_lens")
    if "q_offsets" not in arrays and tokens != requests:
        raise ValueError(f"q has {tokens} tokens and kv_lens {requests} requests: without q_offsets they must agree")
    table = arrays["page_table"]
    if "page_offsets" in arrays:
        check_axes(table, "pages of all requests (page_offsets is given)")
    else:
        check_axes(table, "requests", "pages of a request (a flat list needs page_offsets)")
        check_shape(table, [requests, table.shape[1]], "a row for each of kv_lens")

    if "sinks" in arrays:
        _check_per_head_dtype(arrays["sinks"], kernel)
        check_shape(arrays["sinks"], [heads], "one for each head of q")
    if "out" in arrays:
        check_dtype(arrays["out"], [q.dtype])
        check_shape(arrays["out"], [tokens, heads, v_cache.shape[3]], "q's, with v_cache's head dim")
    if kernel:
        check_served_count("the head dim of q", width, HEAD_DIMS[-1])
        check_served_count("the head dim of v_cache", v_cache.shape[3], HEAD_DIMS[-1])
        check_served_count("q's tokens times its heads", tokens * heads, MAX_QUERY_ROWS)
        check_served_count("the length of kv_lens", requests, MAX_QUERY_ROWS)
        check_served_count("the last dimension of page_table", table.shape[-1])


def check_append_kv(arrays: Arrays, kernel: bool) -> None:
    k, v, slots = arrays["k"], arrays["v"], arrays["slots"]
    check_axes(k, "tokens", "KV heads", "head dim")
    _check_caches(arrays, k, kernel)
    check_dtype(v, [k.dtype])
    check_dtype(slots, INDICES)
    tokens = k.shape[0]
    check_shape(k, [tokens, *arrays["k_cache"].shape[2:]], "k_cache's heads and head dim")
    check_shape(v, [tokens, *arrays["v_cache"].shape[2:]], "k's tokens, and v_cache's heads and head dim")
    check_shape(slots, [tokens], "one for each token of k")


def check_merge_attention(arrays: Arrays, kernel: bool) -> None:
    out_a = arrays["out_a"]
    if len(out_a.shape) == 0:
        raise ValueError("out_a must be [..., head dim], not a scalar")
    check_dtype(out_a, FLOATS)
    check_dtype(arrays["out_b"], [out_a.dtype])
    check_shape(arrays["out_b"], out_a.shape, "that of out_a")
    for name in ("lse_a", "lse_b"):
        check_dtype(arrays[name], ["float32"])
        check_shape(arrays[name], out_a.shape[:-1], "that of out_a without its last dimension")
    if kernel:
        check_served_dtype(out_a, MERGE_DTYPES)
        _check_served_width(out_a)
        check_served_count("the size of out_a", math.prod(out_a.shape), 8 * INT32_MAX)


def _check_caches(arrays: Arrays, rows: Array, kernel: bool) -> None:
    """`rows` are the queries that read the caches, or the keys that go into them."""
    k_cache, v_cache = arrays["k_cache"], arrays["v_cache"]
    check_dtype(rows, FLOATS)
    check_dtype(k_cache, [rows.dtype, *FP8])
    check_dtype(v_cache, [k_cache.dtype])
    for cache in (k_cache, v_cache):
        check_axes(cache, "pages", "page size", "KV heads", "head dim")
        if cache.shape[1] == 0 or cache.shape[2] == 0 or cache.shape[3] == 0:
            raise ValueError(f"{cache.name} has shape {list(cache.shape)}: only its number of pages may be 0")
    check_shape(v_cache, [*k_cache.shape[:3], v_cache.shape[3]], "that of k_cache, but for the head dim")
    kv_heads = k_cache.shape[2]
    for name in ("k_scale", "v_scale"):
        if name in arrays:
            _check_per_head_dtype(arrays[name], kernel)
            if tuple(arrays[name].shape) not in ((), (1,)):
                check_shape(arrays[name], [kv_heads], "one for each KV head, unless it is a scalar")
    if kernel:
        check_served_dtype(rows, HALF)
        _check_served_width(k_cache)
        _check_served_width(v_cache)
        check_served_count("the number of pages in k_cache", k_cache.shape[0])
        check_served_count("the page size of k_cache", k_cache.shape[1])


def _check_served_width(array: Array) -> None:
    if array.shape[-1] % 8 != 0 or array.shape[-1] == 0:
        raise UnsupportedError(f"{array.name} has head dim {array.shape[-1]}; on a GPU it must be a multiple of 8")


def _check_per_head_dtype(array: Array, kernel: bool) -> None:
    check_dtype(array, FLOATS)
    if kernel:
        check_served_dtype(array, (*HALF, "float32"))


def kv_scale_constant(name: str, scale: float | None) -> float:
    return 1.0 if scale is None else as_float(name, scale, low=_SMALLEST_NORMAL)


def softcap_constant(softcap: float | None) -> float:
    """0 stands for none, as it does in models' configurations."""
    if softcap is None or as_float("softcap", softcap, low=0) == 0:
        return 0.0
    return as_float("softcap", softcap, low=_SMALLEST_NORMAL)


def window_sides(window: Window | None, causal: bool) -> tuple[int, int]:
    """How many keys a query sees before and after its own position."""
    if window is None:
        window = (None, None)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be (left, right), not {window!r}")
    left, right = (OPEN_WINDOW if side is None else as_count("each side of window", side) for side in window)
    return min(left, OPEN_WINDOW), 0 if causal else min(right, OPEN_WINDOW)


def head_dim_variant(qk_width: int, v_width: int) -> int:
    return HEAD_DIMS[(max(qk_width, v_width) - 1) // 64]


class PagedLaunch(NamedTuple):
    blocks: int
    log_heads_per_step: int
    log_team_blocks: int
    partials_shape: tuple[int, int]
    merge_tasks_shape: tuple[int, int]


def plan_paged_launch(
    *, requests: int, tokens: int, heads: int, kv_heads: int, head_dim: int, batch_invariant: bool, sm_count: int
) -> PagedLaunch:
    """Sizes from shapes alone: the lengths stay on the device, and the page table's width says nothing of them."""
    width = head_dim + _PARTIAL_TAIL
    if batch_invariant:
        split_rows = min(tokens, requests * _INVARIANT_SPLIT_QUERIES) * heads
        return PagedLaunch(sm_count, 0, 0, (_INVARIANT_PIECES * split_rows, width), (requests * kv_heads, _TASK_WORDS))
    # Neighbouring heads are read together, by a block and by its team: 1 KB runs are 3% faster on an H100 than
    # 256-byte ones. But more heads to a block mean more partial results, which the smallest batches feel.
    log_neighbours = (kv_heads & -kv_heads).bit_length() - 1
    log_heads = min(log_neighbours, 1 if requests * kv_heads <= 16 else 2)
    log_team = min(log_neighbours - log_heads, 2, sm_count.bit_length() - 1)
    blocks = sm_count >> log_team << log_team
    partial_rows = 2 * blocks * min(tokens * heads, _PIECE_ROWS)
    return PagedLaunch(blocks, log_heads, log_team, (partial_rows, width), (blocks, _TASK_WORDS))
