"""The attention operators' rules for tensors. Needs no framework."""

import math

from neve.build.errors import UnsupportedError
from neve.build.own import HALF, SERVED_FLOATS
from neve.ops.attention.kernels import FP8, LATENT_DIM, ROPE_DIM, WIDEST_DIFFERENTIATED_HEAD, WIDEST_HEAD
from neve.ops.attention.options import OPEN_WINDOW
from neve.runtime.rules import (
    FLOATS,
    INDICES,
    INT32_MAX,
    Array,
    Arrays,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_served_dtype,
    check_shape,
)

MAX_QUERY_ROWS = 2**28
LOWEST_BIAS = -1e38
"""A finite entry of a mask counts as no less."""
DIFFERENTIABLE = ("q", "k", "v", "sinks")


def check_attention(arrays: Arrays, kernel: bool) -> None:
    """`kernel` adds the limits of the GPU's kernels to what makes a call sound."""
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    for array in (q, k, v):
        check_axes(array, "batch", "length", "heads", "head dim")
    check_shape(k, [q.shape[0], *k.shape[1:]], "q's batch")
    _check_unpaged_keys(arrays, kernel)
    _check_heads(arrays, q, k, v.shape[-1], q.shape[0], kernel)
    if mask := arrays.get("mask"):
        check_dtype(mask, list(dict.fromkeys(["bool", q.dtype, "float32"])))
        full = [q.shape[0], q.shape[2], q.shape[1], k.shape[1]]
        pairs = zip(reversed(mask.shape), reversed(full), strict=False)
        if len(mask.shape) > 4 or any(size != 1 and size != wanted for size, wanted in pairs):
            raise ValueError(
                f"mask has shape {list(mask.shape)}, which does not broadcast to {full} (batch, heads, queries, keys)"
            )


def check_ragged_attention(arrays: Arrays, kernel: bool) -> None:
    q, k, v, q_offsets = arrays["q"], arrays["k"], arrays["v"], arrays["q_offsets"]
    for array in (q, k, v):
        check_axes(array, "tokens", "heads", "head dim")
    _check_unpaged_keys(arrays, kernel)
    _check_indices(arrays)
    check_axes(q_offsets, "requests + 1")
    requests = q_offsets.shape[0] - 1
    if requests < 0:
        raise ValueError("q_offsets is empty: it must hold one more entry than there are requests")
    check_shape(arrays["kv_offsets"], q_offsets.shape, "that of q_offsets")
    if "kv_lens" in arrays:
        check_shape(arrays["kv_lens"], [requests], "one fewer than q_offsets")
    _check_heads(arrays, q, k, v.shape[-1], requests, kernel)
    _check_packed_mask(arrays, requests)


def check_gradients(arrays: Arrays, kernel: bool) -> None:
    """For a call of dense or ragged attention that has passed its own checks."""
    if "out" in arrays:
        raise ValueError("out cannot be given where a gradient is required: leave it out, or use torch.no_grad()")
    for name in ("q", "v") * kernel:
        check_served_count(
            f"for a gradient, the head dim of {name}", arrays[name].shape[-1], WIDEST_DIFFERENTIATED_HEAD
        )


def check_paged_attention(arrays: Arrays, kernel: bool) -> None:
    q = arrays["q"]
    check_axes(q, "tokens", "heads", "head dim")
    if "k_block_scales" in arrays or "v_block_scales" in arrays:
        arrays = {**arrays, **{f"{side}_cache": _as_unpacked_nvfp4(arrays, side) for side in "kv"}}
    _check_caches(arrays, q, kernel)
    requests = _check_pages(arrays, q, kernel)
    _check_heads(arrays, q, arrays["k_cache"], arrays["v_cache"].shape[-1], requests, kernel)
    _check_packed_mask(arrays, requests)
    if tree_mask := arrays.get("tree_mask"):
        check_dtype(tree_mask, ["bool"])
        check_axes(tree_mask, "tokens", "new tokens of a request")
        check_shape(tree_mask, [q.shape[0], tree_mask.shape[1]], "a row for each token of q")


def check_mla_attention(arrays: Arrays, kernel: bool) -> None:
    q, q_rope, latent, rope = (arrays[name] for name in ("q_latent", "q_rope", "latent_cache", "rope_cache"))
    check_dtype(q, FLOATS)
    for queries, cache in ((q, latent), (q_rope, rope)):
        check_axes(queries, "tokens", "heads", "width")
        check_axes(cache, "pages", "page size", "width")
        check_dtype(queries, [q.dtype])
        check_dtype(cache, [q.dtype])
        check_shape(queries, [*q.shape[:2], cache.shape[2]], f"q_latent's tokens and heads, and {cache.name}'s width")
    check_shape(rope, [*latent.shape[:2], rope.shape[2]], "that of latent_cache, but for the width")
    if latent.shape[1] == 0 or q.shape[1] == 0:
        raise ValueError("the page size of latent_cache and the heads of q_latent must not be 0")
    requests = _check_pages(arrays, q, kernel)
    _check_output(arrays, q, latent.shape[2], requests, kernel)
    if kernel:
        check_served_dtype(q, HALF)
        _check_served_pages(latent)
        for cache, width in ((latent, LATENT_DIM), (rope, ROPE_DIM)):
            if cache.shape[2] != width:
                raise UnsupportedError(f"{cache.name} is {cache.shape[2]} wide; on a GPU it must be {width}")


def check_lightning_attention(arrays: Arrays, kernel: bool) -> None:
    q, v, state = arrays["q"], arrays["v"], arrays["state"]
    check_dtype(q, FLOATS)
    check_dtype(state, ["float32"])
    for array in (q, v):
        check_axes(array, "requests", "heads", "head dim")
    for name, shape, reason in (
        ("k", q.shape, "that of q"),
        ("v", [*q.shape[:2], v.shape[2]], "q's requests and heads"),
        ("out", v.shape, "that of v"),
    ):
        if name in arrays:
            check_dtype(arrays[name], [q.dtype])
            check_shape(arrays[name], shape, reason)
    check_shape(state, [*q.shape, v.shape[2]], "that of q, then v's head dim")
    check_float(arrays["slope"], kernel)
    check_shape(arrays["slope"], [q.shape[1]], "one for each head of q")
    if kernel:
        check_served_dtype(q, SERVED_FLOATS)
        check_served_count("the size of v", math.prod(v.shape))
        check_served_count("the head dim of q", q.shape[2], OPEN_WINDOW)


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
        check_served_dtype(out_a, SERVED_FLOATS)
        _check_served_width(out_a)
        check_served_count("the size of out_a", math.prod(out_a.shape), 8 * INT32_MAX)


def _check_indices(arrays: Arrays) -> None:
    for name in ("page_table", "kv_lens", "q_offsets", "kv_offsets", "page_offsets", "mask_offsets"):
        if name in arrays:
            check_dtype(arrays[name], INDICES)


def _check_pages(arrays: Arrays, q: Array, kernel: bool) -> int:
    """Returns the number of requests."""
    _check_indices(arrays)
    table, kv_lens = arrays["page_table"], arrays["kv_lens"]
    check_axes(kv_lens, "requests")
    tokens, requests = q.shape[0], kv_lens.shape[0]
    for name in ("q_offsets", "page_offsets"):
        if name in arrays:
            check_shape(arrays[name], [requests + 1], "one more than kv_lens")
    if "q_offsets" not in arrays and tokens != requests:
        raise ValueError(
            f"{q.name} has {tokens} tokens and kv_lens {requests} requests: without q_offsets they must agree"
        )
    if "page_offsets" in arrays:
        check_axes(table, "pages of all requests (page_offsets is given)")
    else:
        check_axes(table, "requests", "pages of a request (a flat list needs page_offsets)")
        check_shape(table, [requests, table.shape[1]], "a row for each of kv_lens")
    if kernel:
        check_served_count("the last dimension of page_table", table.shape[-1])
    return requests


def _check_unpaged_keys(arrays: Arrays, kernel: bool) -> None:
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    check_dtype(q, FLOATS)
    for array in (k, v):
        check_dtype(array, [q.dtype])
        if array.shape[-2] == 0 or array.shape[-1] == 0:
            raise ValueError(f"{array.name} has shape {list(array.shape)}: its heads and head dim must not be 0")
    check_shape(v, [*k.shape[:-1], v.shape[-1]], "that of k, but for the head dim")
    _check_kv_scales(arrays, k.shape[-2], kernel)
    if kernel:
        check_served_dtype(q, HALF)
        _check_served_width(k)
        _check_served_width(v)
        check_served_count("the length of k", k.shape[-3], OPEN_WINDOW)


def _check_heads(arrays: Arrays, q: Array, k: Array, v_width: int, requests: int, kernel: bool) -> None:
    (heads, width), (kv_heads, k_width) = q.shape[-2:], k.shape[-2:]
    if width != k_width:
        raise ValueError(f"q has head dim {width}, but {k.name} has {k_width}")
    if heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q has {heads} heads, which is not a positive multiple of {k.name}'s {kv_heads}")
    if sinks := arrays.get("sinks"):
        check_float(sinks, kernel)
        check_shape(sinks, [heads], "one for each head of q")
    if slopes := arrays.get("alibi_slopes"):
        check_float(slopes, kernel)
        shape = [requests, heads] if len(slopes.shape) == 2 else [heads]
        check_shape(slopes, shape, "one for each head of q, or a row of them for each request")
    _check_output(arrays, q, v_width, requests, kernel)
    if kernel:
        check_served_count("the head dim of q", width, WIDEST_HEAD)
        check_served_count(f"the head dim of {k.name.replace('k', 'v', 1)}", v_width, WIDEST_HEAD)


def _check_output(arrays: Arrays, q: Array, v_width: int, requests: int, kernel: bool) -> None:
    if out := arrays.get("out"):
        check_dtype(out, [q.dtype])
        check_shape(out, [*q.shape[:-1], v_width], f"{q.name}'s, with the values' head dim")
    if kernel:
        check_served_count(f"{q.name}'s tokens times its heads", math.prod(q.shape[:-1]), MAX_QUERY_ROWS)
        check_served_count("the number of requests", requests, MAX_QUERY_ROWS)


def _check_packed_mask(arrays: Arrays, requests: int) -> None:
    if ("packed_mask" in arrays) != ("mask_offsets" in arrays):
        raise ValueError("packed_mask and mask_offsets must be given together")
    if mask := arrays.get("packed_mask"):
        check_dtype(mask, ["uint8"])
        check_axes(mask, "bytes of all requests")
        check_shape(arrays["mask_offsets"], [requests + 1], "one more than there are requests")


def _as_unpacked_nvfp4(arrays: Arrays, side: str) -> Array:
    """A cache of the shape that the packed one stands for, in a type that the other rules take."""
    cache, name = arrays[f"{side}_cache"], f"{side}_block_scales"
    if name not in arrays:
        raise ValueError(f"{name} is missing: both caches must be NVFP4, or neither")
    check_dtype(cache, ["uint8"])
    check_dtype(arrays[name], ["float8_e4m3fn", "uint8"])
    check_axes(cache, "pages", "page size", "KV heads", "head dim / 2")
    if cache.shape[3] % 8 != 0:
        raise ValueError(f"{cache.name} has head dim {2 * cache.shape[3]}; in NVFP4 it must be a multiple of 16")
    check_shape(arrays[name], [*cache.shape[:3], cache.shape[3] // 8], f"one for 16 values of {cache.name}")
    return Array(cache.name, [*cache.shape[:3], 2 * cache.shape[3]], FP8[0])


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
    _check_kv_scales(arrays, k_cache.shape[2], kernel)
    if kernel:
        check_served_dtype(rows, HALF)
        _check_served_width(k_cache)
        _check_served_width(v_cache)
        _check_served_pages(k_cache)


def _check_kv_scales(arrays: Arrays, kv_heads: int, kernel: bool) -> None:
    for name in ("k_scale", "v_scale"):
        if name in arrays:
            check_float(arrays[name], kernel)
            if tuple(arrays[name].shape) not in ((), (1,)):
                check_shape(arrays[name], [kv_heads], "one for each KV head, unless it is a scalar")


def _check_served_pages(cache: Array) -> None:
    check_served_count(f"the number of pages in {cache.name}", cache.shape[0])
    check_served_count(f"the page size of {cache.name}", cache.shape[1])


def _check_served_width(array: Array) -> None:
    if array.shape[-1] % 8 != 0 or array.shape[-1] == 0:
        raise UnsupportedError(f"{array.name} has head dim {array.shape[-1]}; on a GPU it must be a multiple of 8")
