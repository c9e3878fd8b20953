"""Attention in plain PyTorch: what the kernels compute, and what CPU tensors run."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from neve.ops.attention.call import LOWEST_BIAS, Constants, Inputs
from neve.ops.kv_cache.packed_latents import unpack_latents
from neve.ops.kv_cache.pages import find_keys, paged_requests
from neve.ops.kv_cache.scales import scale_of_heads
from neve.ops.quant.formats import E2M1
from neve.ops.quant.reference import decode
from neve.ops.rows.rotation import rotate

_LOGITS_AT_ONCE = 2**24


class _Request(NamedTuple):
    number: int
    rows: int | slice
    """Indexes q and the outputs."""
    length: int
    keys: Tensor
    """The keys that are present, and that the window of some query holds."""
    places: tuple[Tensor | int, ...]
    """Index k and v."""


def attend(x: Inputs[Tensor], c: Constants, out: Tensor, lse: Tensor | None) -> None:
    if x.q_rope is not None:  # MLA's caches get an axis for their one head.
        rope_cache = None if x.rope_cache is None else x.rope_cache[:, :, None]
        x = x._replace(k=x.k[:, :, None], v=x.v[:, :, None], rope_cache=rope_cache)
    all_out, all_lse = torch.zeros_like(out), x.q.new_full(x.q.shape[:-1], -torch.inf, dtype=torch.float32)
    x = x._replace(q=x.q.to(out.dtype))
    for request in _requests(x, c) if x.indices is None else _choices(x, c):
        q, k, v = _operands(x, c, request)
        for rows, weights, own_lse, _ in _weigh(x, c, request, q, k):
            all_out[request.rows][rows] = _by_keys(weights[..., :-1], v)
            all_lse[request.rows][rows] = own_lse
    out.copy_(all_out)
    if lse is not None:
        lse.copy_(all_lse)


def differentiate(
    x: Inputs[Tensor], c: Constants, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the sinks."""
    dtype, kv_heads = torch.promote_types(x.q.dtype, torch.float32), x.k.shape[-2]
    dq, dk, dv = (tensor.new_zeros(tensor.shape, dtype=dtype) for tensor in (x.q, x.k, x.v))
    d_sinks = dq.new_zeros(dq.shape[-2])
    for request in _requests(x, c):
        q, k, v = _operands(x, c, request)
        for rows, weights, lse, logit_slopes in _weigh(x, c, request, q, k):
            own_d_out = d_out[request.rows][rows].to(dtype)
            d_weights = torch.nn.functional.pad(_by_columns(own_d_out, v), (0, 1))
            delta = (weights * d_weights).sum(-1)
            if d_lse is not None:
                delta -= d_lse[request.rows][rows].masked_fill(lse.isneginf(), 0)
            d_logits = weights * (d_weights - delta[..., None])
            d_scores = d_logits[..., :-1] * logit_slopes
            dq[request.rows][rows] = _by_keys(d_scores, k)
            dk[request.places] += _by_queries(d_scores, q[rows], kv_heads)
            dv[request.places] += _by_queries(weights[..., :-1], own_d_out, kv_heads)
            d_sinks += d_logits[..., -1].sum(0)
    return dq, dk, dv, d_sinks


def _by_columns(rows: Tensor, keys: Tensor) -> Tensor:
    return torch.einsum("qhgd,khd->qhgk", rows.unflatten(1, (keys.shape[1], -1)), keys).flatten(1, 2)


def _by_keys(weights: Tensor, keys: Tensor) -> Tensor:
    return torch.einsum("qhgk,khd->qhgd", weights.unflatten(1, (keys.shape[1], -1)), keys).flatten(1, 2)


def _by_queries(weights: Tensor, rows: Tensor, kv_heads: int) -> Tensor:
    return torch.einsum("qhgk,qhgd->khd", weights.unflatten(1, (kv_heads, -1)), rows.unflatten(1, (kv_heads, -1)))


def _operands(x: Inputs[Tensor], c: Constants, request: _Request) -> tuple[Tensor, Tensor, Tensor]:
    """A request's queries, keys and values, as [tokens, heads, head dim]."""
    dtype = torch.promote_types(x.q.dtype, torch.float32)
    q = x.q[request.rows].to(dtype)
    if x.q_rope is not None:
        k = _read_latents(x, request, dtype) * scale_of_heads(x.k_scales, c.k_scale, q)
        return torch.cat([q, x.q_rope[request.rows].to(dtype)], -1), k, k[..., : q.shape[-1]]
    k = _read(x.k, x.k_block_scales, request, dtype) * scale_of_heads(x.k_scales, c.k_scale, q)
    v = _read(x.v, x.v_block_scales, request, dtype) * scale_of_heads(x.v_scales, c.v_scale, q)
    if c.rope_theta:
        positions = torch.arange(request.length - len(q), request.length, device=q.device)
        q, k = _rotate(c, q, positions), _rotate(c, k, request.keys)
    return q, k, v


def _weigh(
    x: Inputs[Tensor], c: Constants, request: _Request, q: Tensor, k: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | float]]:
    """For each run of queries: its weights, as [rows, heads, keys and then the sink]; its LSE; and the derivative of
    its logits by q . k."""
    (queries, heads, _), scale = q.shape, c.scale
    sink = q.new_full([heads], -torch.inf) if x.sinks is None else x.sinks.to(q.dtype)
    block = max(1, _LOGITS_AT_ONCE // (heads * max(len(k), 1)))
    for first in range(0, queries, block):
        rows = torch.arange(first, min(first + block, queries), device=q.device)
        logits = _by_columns(q[rows], k) * scale
        slopes: Tensor | float = scale
        if c.softcap:
            capped = torch.tanh(logits / c.softcap)
            logits, slopes = c.softcap * capped, scale * (1 - capped**2)
        ahead = request.keys - (request.length - queries + rows)[:, None, None]
        if x.alibi_slopes is not None:
            alibi = x.alibi_slopes[request.number] if x.alibi_slopes.dim() == 2 else x.alibi_slopes
            logits -= alibi.to(q.dtype)[:, None] * ahead.abs()
        if (mask := _mask(x, request, rows, queries)) is not None:
            if mask.dtype == torch.bool:
                logits = logits.where(mask, -torch.inf)
            else:
                logits += mask.to(q.dtype).clamp(min=LOWEST_BIAS).masked_fill(mask.isneginf(), -torch.inf)
        if x.block_mask is not None:
            blocks = x.block_mask.expand(len(x.q), -1, -1, -1)[request.number]
            shown = blocks[:, rows[:, None] // c.block_size, request.keys // c.block_size]
            logits = logits.where(shown.transpose(0, 1), -torch.inf)
        logits = logits.masked_fill((ahead < -c.left) | (ahead > c.right), -torch.inf)
        weights, lse = softmax(torch.cat([logits, sink[:, None].expand(len(logits), -1, 1)], dim=-1))
        yield slice(first, first + block), weights, lse, slopes


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the LSE over the last dimension. A row of -inf gives zeros and -inf."""
    lse = logits.logsumexp(-1)
    return logits.softmax(-1).masked_fill(lse.isneginf()[..., None], 0), lse


def _requests(x: Inputs[Tensor], c: Constants) -> Iterator[_Request]:
    def seen_keys(queries: int, length: int) -> Tensor:
        # The others are never read: they may hold anything.
        return torch.arange(min(max(length - queries - c.left, 0), length), length, device=x.q.device)

    if x.layout == "dense":
        for number in range(len(x.q)):
            keys = seen_keys(x.q.shape[1], x.k.shape[1])
            if x.mask is not None and x.mask.dtype == torch.bool and x.mask.shape[-3:-1].numel() == 1:
                keys = keys[x.mask.expand(len(x.q), 1, 1, x.k.shape[1])[number, 0, 0, keys]]
            yield _Request(number, number, x.k.shape[1], keys, (number, keys))
        return

    pages, page_size = x.k.shape[:2]
    # Ragged keys are pages of one key, listed in order.
    table, page_size = (torch.arange(pages), 1) if x.page_table is None else (x.page_table, page_size)
    page_offsets = x.kv_offsets if x.page_table is None else x.page_offsets
    requests = paged_requests(len(x.q), page_size, table, x.kv_lens, x.q_offsets, page_offsets)
    for number, (rows, own_pages, length) in enumerate(requests):
        keys = seen_keys(rows.stop - rows.start, length)
        present, places = find_keys(keys, own_pages, pages, page_size)
        yield _Request(number, rows, length, keys[present], places[: x.k.dim() - 2])


def _choices(x: Inputs[Tensor], c: Constants) -> Iterator[_Request]:
    """With `indices` each query is a request, of the keys that it lists. They keep their distances from it."""
    assert x.indices is not None
    for number, rows, length, keys, places in _requests(x, c):
        assert isinstance(rows, slice)
        for token in range(rows.start, rows.stop):
            listed = x.indices[token].long()
            found = torch.searchsorted(keys, listed[torch.isin(listed, keys)])
            own_places = tuple(torch.as_tensor(place)[found] for place in places)
            yield _Request(number, slice(token, token + 1), length - (rows.stop - 1 - token), keys[found], own_places)


def _read_latents(x: Inputs[Tensor], request: _Request, dtype: torch.dtype) -> Tensor:
    """Each key's latent, and then its RoPE part."""
    rows = x.k[request.places]
    if rows.dtype == torch.uint8:
        return torch.cat(unpack_latents(rows, x.q.shape[-1], x.q.dtype), -1).to(dtype)
    parts = [rows] if x.rope_cache is None else [rows, x.rope_cache[request.places]]
    return torch.cat([part.to(dtype) for part in parts], -1)


def _read(cache: Tensor, block_scales: Tensor | None, request: _Request, dtype: torch.dtype) -> Tensor:
    rows = cache[request.places]
    if block_scales is None:
        return rows.to(dtype)
    scales = block_scales[request.places].view(torch.float8_e4m3fn).to(dtype)
    return decode(rows, E2M1).to(dtype) * scales.repeat_interleave(16, -1)


def _rotate(c: Constants, x: Tensor, positions: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    steps = c.rope_theta ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half) / c.rope_scale
    angles = positions[:, None, None] * steps
    return rotate(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype), interleaved=False)


def _mask(x: Inputs[Tensor], request: _Request, rows: Tensor, queries: int) -> Tensor | None:
    """The caller's mask for these rows, as [rows, heads or 1, keys]. Where it has no entry it hides nothing."""
    if x.mask is not None and x.mask.numel() > 0:
        dense = x.mask.expand(len(x.q), x.q.shape[2], queries, request.length)
        return dense[request.number][:, rows[:, None], request.keys].transpose(0, 1)
    if x.tree_mask is not None and x.tree_mask.numel() > 0:
        column, width = request.keys - (request.length - queries), x.tree_mask.shape[1]
        entries = x.tree_mask[request.rows][rows[:, None], column.clamp(0, width - 1)]
        return (entries | (column < 0) | (column >= width))[:, None]
    if x.packed_mask is None or x.mask_offsets is None or (size := len(x.packed_mask)) == 0:
        return None
    bit = 8 * min(max(int(x.mask_offsets[request.number]), 0), size) + rows[:, None] * request.length + request.keys
    return ((x.packed_mask[(bit // 8).clamp(max=size - 1)] >> (bit % 8) & 1).bool() | (bit >= 8 * size))[:, None]
