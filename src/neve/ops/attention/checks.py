"""What makes an attention call's tensors sound, and with `on_gpu` the kernels' limits. Needs no framework."""

import math

from neve.build.errors import UnsupportedError
from neve.build.own import FP8, HALF
from neve.ops.attention.call import OPEN_WINDOW, Constants, Inputs
from neve.ops.attention.kernels import BLOCK_SPARSE_DIMS, LATENT_DIM, ROPE_DIM, WIDEST_DIFFERENTIATED_HEAD, WIDEST_HEAD
from neve.ops.kv_cache.checks import (
    check_caches,
    check_kv_scale,
    check_page_table,
    check_rows_in_16_bytes,
    check_served_head_dim,
)
from neve.ops.kv_cache.latent import check_latent_caches, check_latent_scale
from neve.runtime.arrays import Array, ceil_div
from neve.runtime.checks import (
    FLOATS,
    INDICES,
    check_axes,
    check_dtype,
    check_float,
    check_in_vectors,
    check_served_count,
    check_served_dtype,
    check_shape,
)

_MOST_QUERY_ROWS = 2**28


def check_inputs(x: Inputs[Array], on_gpu: bool) -> None:
    for indices in (x.kv_lens, x.q_offsets, x.kv_offsets, x.mask_offsets, x.indices):
        if indices is not None:
            check_dtype(indices, INDICES)
    _CHECKS[x.layout](x, on_gpu)
    requests = x.requests()
    _check_packed_mask(x, requests)
    _check_indices(x, on_gpu)
    if on_gpu:
        check_served_count(f"{x.q.name}'s tokens times its heads", math.prod(x.q.shape[:-1]), _MOST_QUERY_ROWS)
        check_served_count("the number of requests", requests, _MOST_QUERY_ROWS)
        for cache in (x.k, x.v, x.rope_cache) if x.page_table is not None else ():
            if cache is not None:
                check_in_vectors(cache)


def check_differentiated_widths(q_width: int, v_width: int) -> None:
    for name, width in (("q", q_width), ("v", v_width)):
        check_served_count(f"for a gradient, the head dim of {name}", width, WIDEST_DIFFERENTIATED_HEAD)


def check_block_mask(x: Inputs[Array], c: Constants, on_gpu: bool) -> None:
    mask = x.block_mask
    assert mask is not None
    check_dtype(mask, ["bool"])
    check_axes(mask, "batch", "heads", "query blocks", "key blocks")
    batch, heads = (1 if given == 1 else wanted for given, wanted in zip(mask.shape, x.q.shape[::2], strict=False))
    blocks = (ceil_div(rows.shape[1], c.block_size) for rows in (x.q, x.k))
    check_shape(mask, [batch, heads, *blocks], f"with an entry for each block of {c.block_size} queries and keys")
    if on_gpu:
        if x.k.itemsize == 1 or c.rope_theta:
            raise UnsupportedError("block_mask is not served with FP8 keys or rope_theta")
        for rows in (x.q, x.v):
            check_served_count(
                f"with block_mask, the head dim of {rows.name}", rows.shape[-1], BLOCK_SPARSE_DIMS[-1][0]
            )


def _check_dense(x: Inputs[Array], on_gpu: bool) -> None:
    q, k = x.q, x.k
    for array in (q, k, x.v):
        check_axes(array, "batch", "length", "heads", "head dim")
    check_shape(k, [q.shape[0], *k.shape[1:]], "q's batch")
    _check_unpaged_keys(x, on_gpu)
    _check_heads(x, k, x.v, on_gpu)
    if (mask := x.mask) is not None:
        check_dtype(mask, list(dict.fromkeys(["bool", q.dtype, "float32"])))
        full = [q.shape[0], q.shape[2], q.shape[1], k.shape[1]]
        pairs = zip(reversed(mask.shape), reversed(full), strict=False)
        if mask.ndim > 4 or any(size != 1 and size != wanted for size, wanted in pairs):
            raise ValueError(
                f"mask has shape {list(mask.shape)}, which does not broadcast to {full} (batch, heads, queries, keys)"
            )


def _check_ragged(x: Inputs[Array], on_gpu: bool) -> None:
    assert x.q_offsets is not None and x.kv_offsets is not None
    for array in (x.q, x.k, x.v):
        check_axes(array, "tokens", "heads", "head dim")
    _check_unpaged_keys(x, on_gpu)
    check_axes(x.q_offsets, "requests + 1")
    if x.requests() < 0:
        raise ValueError("q_offsets is empty: it must hold one more entry than there are requests")
    check_shape(x.kv_offsets, x.q_offsets.shape, "that of q_offsets")
    if x.kv_lens is not None:
        check_shape(x.kv_lens, [x.requests()], "one fewer than q_offsets")
    _check_heads(x, x.k, x.v, on_gpu)


def _check_paged(x: Inputs[Array], on_gpu: bool) -> None:
    q, k, v = x.q, x.k, x.v
    check_axes(q, "tokens", "heads", "head dim")
    if x.k_block_scales is not None or x.v_block_scales is not None:
        k, v = _as_unpacked_nvfp4(k, x.k_block_scales), _as_unpacked_nvfp4(v, x.v_block_scales)
    check_caches(k, v, _as_widened(q, x.k), on_gpu)
    _check_pages(x, on_gpu)
    _check_heads(x, k, v, on_gpu)
    if (tree_mask := x.tree_mask) is not None:
        if x.packed_mask is not None:
            raise ValueError("tree_mask and packed_mask are two forms of one mask: give one")
        check_dtype(tree_mask, ["bool"])
        check_axes(tree_mask, "tokens", "new tokens of a request")
        check_shape(tree_mask, [q.shape[0], tree_mask.shape[1]], "a row for each token of q")


def _check_latent(x: Inputs[Array], on_gpu: bool) -> None:
    assert x.q_rope is not None
    q, q_rope = x.q, x.q_rope
    for queries in (q, q_rope):
        check_axes(queries, "tokens", "heads", "width")
    check_dtype(q, [*FLOATS, *FP8])
    check_dtype(q_rope, [q.dtype])
    check_shape(q_rope, [*q.shape[:2], q_rope.shape[2]], "that of q_latent, but for the width")
    if q.shape[1] == 0:
        raise ValueError("q_latent must have at least one head")
    check_latent_caches(x.k, x.rope_cache, _as_widened(q, x.k), q_rope, on_gpu)
    check_latent_scale(x.k_scales, on_gpu)
    _check_pages(x, on_gpu)
    if x.sinks is not None:
        check_float(x.sinks, on_gpu)
        check_shape(x.sinks, [q.shape[1]], "one for each head of q_latent")
    if on_gpu:
        check_served_count("the width of q_latent", q.shape[2], LATENT_DIM)
        check_served_count("the width of q_rope", q_rope.shape[2], ROPE_DIM)
        for cache in (x.k, x.rope_cache):
            if cache is not None and cache.itemsize == 1:
                check_rows_in_16_bytes(cache)


def _as_widened(q: Array, cache: Array) -> Array:
    """FP8 queries, which need an FP8 cache, meet the other checks as the 16-bit ones that hold them."""
    if q.dtype not in FP8:
        return q
    if cache.dtype not in FP8:
        raise TypeError(f"{q.name} is {q.dtype}, so {cache.name} must be FP8 too, not {cache.dtype}")
    return q._replace(dtype="bfloat16")


_CHECKS = {"dense": _check_dense, "ragged": _check_ragged, "paged": _check_paged, "latent": _check_latent}


def _check_pages(x: Inputs[Array], on_gpu: bool) -> None:
    assert x.page_table is not None and x.kv_lens is not None
    check_page_table(x.q, x.page_table, x.kv_lens, x.q_offsets, x.page_offsets, on_gpu)


def _check_unpaged_keys(x: Inputs[Array], on_gpu: bool) -> None:
    check_dtype(x.q, FLOATS)
    for array in (x.k, x.v):
        check_dtype(array, [x.q.dtype])
        if array.shape[-2] == 0 or array.shape[-1] == 0:
            raise ValueError(f"{array.name} has shape {list(array.shape)}: its heads and head dim must not be 0")
    check_shape(x.v, [*x.k.shape[:-1], x.v.shape[-1]], "that of k, but for the head dim")
    if on_gpu:
        check_served_dtype(x.q, HALF)
        check_served_head_dim(x.k)
        check_served_head_dim(x.v)
        check_served_count("the length of k", x.k.shape[-3], OPEN_WINDOW)


def _check_heads(x: Inputs[Array], k: Array, v: Array, on_gpu: bool) -> None:
    (heads, width), (kv_heads, k_width) = x.q.shape[-2:], k.shape[-2:]
    if width != k_width:
        raise ValueError(f"q has head dim {width}, but {k.name} has {k_width}")
    if heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q has {heads} heads, which is not a positive multiple of {k.name}'s {kv_heads}")
    check_kv_scale(x.k_scales, kv_heads, on_gpu)
    check_kv_scale(x.v_scales, kv_heads, on_gpu)
    if x.sinks is not None:
        check_float(x.sinks, on_gpu)
        check_shape(x.sinks, [heads], "one for each head of q")
    if (slopes := x.alibi_slopes) is not None:
        check_float(slopes, on_gpu)
        shape = [x.requests(), heads] if slopes.ndim == 2 else [heads]
        check_shape(slopes, shape, "one for each head of q, or a row of them for each request")
    if on_gpu:
        check_served_count("the head dim of q", width, WIDEST_HEAD)
        check_served_count(f"the head dim of {v.name}", v.shape[-1], WIDEST_HEAD)


def _check_packed_mask(x: Inputs[Array], requests: int) -> None:
    if (x.packed_mask is None) != (x.mask_offsets is None):
        raise ValueError("packed_mask and mask_offsets must be given together")
    if x.packed_mask is not None and x.mask_offsets is not None:
        check_dtype(x.packed_mask, ["uint8"])
        check_axes(x.packed_mask, "bytes of all requests")
        check_shape(x.mask_offsets, [requests + 1], "one more than there are requests")


def _check_indices(x: Inputs[Array], on_gpu: bool) -> None:
    if (indices := x.indices) is None:
        return
    check_axes(indices, "tokens", "chosen keys")
    check_shape(indices, [x.q.shape[0], indices.shape[1]], f"a row for each token of {x.q.name}")
    if indices.shape[1] == 0:
        raise ValueError("indices has no columns: list -1 for a query that sees no key")
    for other in (x.tree_mask, x.packed_mask, x.alibi_slopes):
        if other is not None:
            raise ValueError(f"indices and {other.name} cannot be given together")
    if on_gpu:
        check_served_count("the last dimension of indices", indices.shape[1], OPEN_WINDOW)


def _as_unpacked_nvfp4(cache: Array, scales: Array | None) -> Array:
    """Returns a cache of the shape that the packed one stands for, in a dtype that the other checks take."""
    if scales is None:
        raise ValueError(f"{cache.name[0]}_block_scales is missing: both caches must be NVFP4, or neither")
    check_dtype(cache, ["uint8"])
    check_dtype(scales, ["float8_e4m3fn", "uint8"])
    check_axes(cache, "pages", "page size", "KV heads", "head dim / 2")
    if cache.shape[3] % 8 != 0:
        raise ValueError(f"{cache.name} has head dim {2 * cache.shape[3]}; in NVFP4 it must be a multiple of 16")
    check_shape(scales, [*cache.shape[:3], cache.shape[3] // 8], f"one for 16 values of {cache.name}")
    return Array(cache.name, (*cache.shape[:3], 2 * cache.shape[3]), FP8[0], ())
