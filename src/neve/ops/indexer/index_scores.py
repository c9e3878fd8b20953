"""The scores by which sparse attention chooses its keys."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.indexer.kernels import INDEX_DIMS, INDEX_DTYPES, INDEX_SCORES, MOST_INDEX_HEADS
from neve.ops.indexer.seen import MOST_KEYS, check_seen, seen_keys
from neve.ops.kv_cache.checks import check_page_table, check_rows_in_16_bytes, check_served_pages
from neve.ops.kv_cache.pages import find_keys, page_ranges, paged_requests
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import (
    FLOATS,
    Outputs,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_served_dtype,
    check_shape,
)
from neve.runtime.operator import Operator
from neve.runtime.ranges import Range, offset_ranges
from neve.runtime.records import A, Output, Rows, Strided
from neve.runtime.steps import Steps

_PRODUCTS_AT_ONCE = 2**24


def index_scores(
    q: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    q_offsets: Tensor | None = None,
    key_scales: Tensor | None = None,
    lens: Tensor | None = None,
    starts: Tensor | None = None,
    fill: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """DeepSeek's lightning indexer: a key's score is the sum over the heads of `weight * relu(q . key)`.

    Args:
        q: `[tokens, heads, head dim]`, also in `float8_e4m3fn`. Its scales and any constant belong in the weights.
        weights: `[tokens, heads]`, of either sign.
        key_cache: `[pages, page size, head dim]` in q's dtype. The heads share each key.
        page_table, kv_lens, q_offsets: each request's pages, keys and queries, as in `paged_attention`.
        key_scales: float32 `[pages, page size]`, by which each key's score is multiplied.
        lens, starts: `[tokens]`. A query sees its request's keys from `starts` up to `lens`; by default all up to its
            own.
        fill: whether keys that a query does not see get -inf. Otherwise their places are left as they are.
        out: where to write. It may have any number of columns, which count the keys from the first.

    Returns:
        float32 `[tokens, keys]`, with as many columns as a row of `page_table` has keys. A key in a page that is out of
        range has -inf.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for float32 or float64 queries, more than 64 heads, a head dim over 256, or rows of
            key_cache that do not start and end on multiples of 16 bytes.
    """
    call = IndexScores(q, weights, key_cache, page_table, kv_lens, q_offsets, key_scales, lens, starts, fill, out)
    scores: Tensor = _OPERATOR(call)[0]
    return scores


class IndexScores(NamedTuple, Generic[A]):
    q: Rows[A]
    weights: Strided[A]
    key_cache: Rows[A]
    page_table: Strided[A]
    kv_lens: Strided[A]
    q_offsets: Strided[A] | None
    key_scales: Strided[A] | None
    lens: Strided[A] | None
    starts: Strided[A] | None
    fill: bool
    out: Output[A] = None


def _check(call: IndexScores[Array], on_gpu: bool) -> Outputs:
    q, cache = call.q, call.key_cache
    check_axes(q, "tokens", "heads", "head dim")
    check_axes(cache, "pages", "page size", "head dim")
    check_dtype(q, [*FLOATS, "float8_e4m3fn"])
    check_dtype(cache, [q.dtype])
    check_shape(cache, [*cache.shape[:2], q.shape[2]], "q's head dim")
    if 0 in (*q.shape[1:], cache.shape[1]):
        raise ValueError("the heads and the head dim of q, and the page size of key_cache, must not be 0")
    check_float(call.weights, on_gpu)
    check_shape(call.weights, q.shape[:2], "q's tokens and heads")
    if call.key_scales is not None:
        check_dtype(call.key_scales, ["float32"])
        check_shape(call.key_scales, cache.shape[:2], "one for each key of key_cache")
    check_page_table(q, call.page_table, call.kv_lens, call.q_offsets, None, on_gpu)
    check_seen(call.starts, call.lens, q.shape[0], "one for each token of q")
    columns = call.page_table.shape[1] * cache.shape[1]
    if call.out is not None:
        check_axes(call.out, "tokens", "keys")
        columns = call.out.shape[1]
    if on_gpu:
        check_served_dtype(q, INDEX_DTYPES)
        check_served_count("the number of tokens in q", q.shape[0], MOST_KEYS)
        check_served_count("the number of heads in q", q.shape[1], MOST_INDEX_HEADS)
        check_served_count("the head dim of q", q.shape[2], INDEX_DIMS[-1])
        check_served_count("the number of scores for a token", columns, MOST_KEYS)
        check_served_pages(cache)
        check_rows_in_16_bytes(cache)
    return {"out": Allocation((q.shape[0], columns), "float64" if q.dtype == "float64" else "float32")}


def _reference(call: IndexScores[Tensor]) -> None:
    out, (pages, page_size, _) = call.out, call.key_cache.shape
    if call.fill:
        out.fill_(-torch.inf)
    for rows, own_pages, length in paged_requests(
        len(call.q), page_size, call.page_table, call.kv_lens, call.q_offsets, None
    ):
        keys = torch.arange(min(length, out.shape[1]), device=out.device)
        present, places = find_keys(keys, own_pages, pages, page_size)
        cached = call.key_cache[places].to(out.dtype)
        scales = 1 if call.key_scales is None else call.key_scales[places]
        all_tokens = torch.arange(rows.start, rows.stop, device=out.device)
        for tokens in all_tokens.split(max(1, _PRODUCTS_AT_ONCE // (call.q.shape[1] * max(len(keys), 1)))):
            products = (call.q[tokens].to(out.dtype) @ cached.T).relu()
            scores = out.new_full((len(tokens), len(keys)), -torch.inf)
            scores[:, present] = (call.weights[tokens, :, None].to(out.dtype) * products).sum(1) * scales
            lens = length - rows.stop + tokens + 1 if call.lens is None else call.lens[tokens]
            seen = seen_keys(None if call.starts is None else call.starts[tokens], lens, keys)
            out[tokens, : len(keys)] = scores.where(seen, out[tokens, : len(keys)])


def _steps(call: IndexScores[Array], steps: Steps) -> None:
    if call.out.size == 0:
        return
    head_dim = next(width for width in INDEX_DIMS if width >= call.q.shape[2])
    steps.launch(
        INDEX_SCORES, {"dtype": call.q.dtype, "head_dim": head_dim},
        q=call.q if call.q.rows_start_on(16) else steps.copied(call.q), weights=call.weights,
        key_cache=steps.with_axis(call.key_cache, 2), key_scales=call.key_scales, page_table=call.page_table,
        kv_lens=call.kv_lens, q_offsets=call.q_offsets, starts=call.starts, lens=call.lens, out=call.out,
        fill=call.fill, sm_count=steps.gpu.sm_count,
    )  # fmt: skip


def _ranges(call: IndexScores[Tensor]) -> Iterator[Range]:
    yield from offset_ranges("q_offsets", call.q_offsets, len(call.q))
    yield from page_ranges(call.key_cache, call.page_table, call.kv_lens, None)


_OPERATOR = Operator("index_scores", IndexScores, check=_check, reference=_reference, steps=_steps, ranges=_ranges)
