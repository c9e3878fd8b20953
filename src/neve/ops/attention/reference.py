"""Attention in plain PyTorch: what the kernels compute, and what CPU tensors run."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from neve.ops.attention.call import Call
from neve.ops.attention.kv_scale import KvScale
from neve.ops.quant.formats import E2M1
from neve.ops.quant.reference import decode
from neve.ops.rope.reference import rotate

_LOGITS_AT_ONCE = 2**24
_LOWEST_BIAS = -1e38


class _Request(NamedTuple):
    number: int
    rows: int | slice
    """Indexes q and the outputs."""
    length: int
    keys: Tensor
    """Those that are present, and that the window of some query holds."""
    places: tuple[Tensor | int, ...]
    """Index k and v."""


def attend_batch(call: Call) -> None:
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    k_scale = KvScale(call.k_scales, call.k_scale).per_head(dtype, call.q.device)
    v_scale = KvScale(call.v_scales, call.v_scale).per_head(dtype, call.q.device)
    out = torch.zeros_like(call.out)
    lse = torch.full(call.q.shape[:-1], -torch.inf, device=call.q.device)
    for request in _requests(call):
        q = call.q[request.rows].to(dtype)
        k = _read(call.k, call.k_block_scales, request, dtype) * k_scale
        v = _read(call.v, call.v_block_scales, request, dtype) * v_scale
        if call.q_tail is not None and call.k_tail is not None:
            q, k = torch.cat([q, call.q_tail[request.rows]], -1), torch.cat([k, call.k_tail[request.places]], -1)
        positions = torch.arange(request.length - len(q), request.length, device=q.device)
        if call.rope_theta:
            q, k = _rotate(call, q, positions), _rotate(call, k, request.keys)
        out[request.rows], lse[request.rows] = _attend(call, request, q, k, v, positions)
    call.out.copy_(out)
    if call.lse is not None:
        call.lse.copy_(lse)


def _attend(call: Call, request: _Request, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """One request's output and LSE. Tensors are [tokens, heads, head dim]."""
    queries, heads, _ = q.shape
    keys, kv_heads, v_width = v.shape
    out, lse = q.new_empty(queries, heads, v_width), q.new_empty(queries, heads)
    sink = q.new_full([heads], -torch.inf) if call.sinks is None else call.sinks.to(q.dtype)
    block = max(1, _LOGITS_AT_ONCE // (heads * max(keys, 1)))
    for rows in torch.arange(queries, device=q.device).split(block):
        grouped = q[rows].unflatten(1, (kv_heads, -1))
        logits = torch.einsum("qhgd,khd->qhgk", grouped, k).flatten(1, 2) * call.logit_scale()
        if call.softcap:
            logits = call.softcap * torch.tanh(logits / call.softcap)
        ahead = request.keys - positions[rows, None, None]
        if call.alibi_slopes is not None:
            slopes = call.alibi_slopes[request.number] if call.alibi_slopes.dim() == 2 else call.alibi_slopes
            logits -= slopes.to(q.dtype)[:, None] * ahead.abs()
        if (mask := _mask(call, request, rows, queries)) is not None:
            if mask.dtype == torch.bool:
                logits = logits.where(mask, -torch.inf)
            else:
                logits += mask.to(q.dtype).clamp(min=_LOWEST_BIAS).masked_fill(mask.isneginf(), -torch.inf)
        logits = logits.masked_fill((ahead < -call.left) | (ahead > call.right), -torch.inf)

        weights, lse[rows] = softmax(torch.cat([logits, sink[:, None].expand(len(logits), -1, 1)], dim=-1))
        out[rows] = torch.einsum("qhgk,khd->qhgd", weights[..., :keys].unflatten(1, (kv_heads, -1)), v).flatten(1, 2)
    return out, lse


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the LSE over the last dimension. A row of -inf gives zeros and -inf."""
    lse = logits.logsumexp(-1)
    return logits.softmax(-1).masked_fill(lse.isneginf()[..., None], 0), lse


def _requests(call: Call) -> Iterator[_Request]:
    def seen_keys(queries: int, length: int) -> Tensor:
        # The others are never read: they may hold anything.
        return torch.arange(min(max(length - queries - call.left, 0), length), length, device=call.q.device)

    if call.q.dim() == 4:
        keys = seen_keys(call.q.shape[1], call.k.shape[1])
        yield from (_Request(number, number, call.k.shape[1], keys, (number, keys)) for number in range(len(call.q)))
        return

    tokens, (pages, page_size) = len(call.q), call.k.shape[:2]
    q_offsets = torch.arange(tokens + 1) if call.q_offsets is None else call.q_offsets
    starts = q_offsets.clamp(0, tokens).cummax(0).values.tolist()
    # Ragged keys are pages of one key, listed in order.
    table, page_size = (torch.arange(pages), 1) if call.page_table is None else (call.page_table, page_size)
    for number in range(len(starts) - 1):
        if call.page_offsets is None:
            own_pages = table[number]
        else:
            first, end = call.page_offsets[number : number + 2].clamp(min=0).tolist()
            own_pages = table[first:end]
        length = len(own_pages) * page_size
        if call.kv_lens is not None:
            length = min(max(int(call.kv_lens[number]), 0), length)
        keys = seen_keys(starts[number + 1] - starts[number], length)
        page = own_pages[keys // page_size].long()
        present = (page >= 0) & (page < pages)
        places = page[present], keys[present] % page_size
        yield _Request(number, slice(*starts[number : number + 2]), length, keys[present], places[: call.k.dim() - 2])


def _read(cache: Tensor, block_scales: Tensor | None, request: _Request, dtype: torch.dtype) -> Tensor:
    rows = cache[request.places]
    if block_scales is None:
        return rows.to(dtype)
    scales = block_scales[request.places].view(torch.float8_e4m3fn).to(dtype)
    return decode(rows, E2M1).to(dtype) * scales.repeat_interleave(16, -1)


def _rotate(call: Call, x: Tensor, positions: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    steps = call.rope_theta ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half) / call.rope_scale
    angles = positions[:, None, None] * steps
    return rotate(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype), interleaved=False)


def _mask(call: Call, request: _Request, rows: Tensor, queries: int) -> Tensor | None:
    """The caller's mask for these rows, as [rows, heads or 1, keys]. Where it has no entry it hides nothing."""
    if call.mask is None or call.mask.numel() == 0:
        return None
    if call.q.dim() == 4 and (dense := call.dense_mask()) is not None:
        return dense[request.number][:, rows[:, None], request.keys].transpose(0, 1)
    if call.mask_offsets is None:
        column, width = request.keys - (request.length - queries), call.mask.shape[1]
        entries = call.mask[request.rows][rows[:, None], column.clamp(0, width - 1)]
        return (entries | (column < 0) | (column >= width))[:, None]
    size = len(call.mask)
    bit = 8 * min(max(int(call.mask_offsets[request.number]), 0), size) + rows[:, None] * request.length + request.keys
    return ((call.mask[(bit // 8).clamp(max=size - 1)] >> (bit % 8) & 1).bool() | (bit >= 8 * size))[:, None]
