"""Attention in plain PyTorch: what the kernels compute, and what CPU tensors run."""

import torch
from torch import Tensor

_LOGITS_AT_ONCE = 2**24


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_positions: Tensor,
    window: tuple[int, int],
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """One request's output and LSE. Tensors are [tokens, heads, head dim]; query i is at position i."""
    queries, heads, _ = q.shape
    keys, kv_heads, v_width = v.shape
    out, lse = q.new_empty(queries, heads, v_width), q.new_empty(queries, heads)
    sink = q.new_full([heads], -torch.inf) if sinks is None else sinks.to(q.dtype)
    block = max(1, _LOGITS_AT_ONCE // (heads * max(keys, 1)))
    for first in range(0, queries, block):
        rows = slice(first, first + block)
        grouped = q[rows].unflatten(1, (kv_heads, -1))
        logits = torch.einsum("qhgd,khd->qhgk", grouped, k).flatten(1, 2) * scale
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        ahead = key_positions - torch.arange(first, first + len(logits), device=q.device)[:, None, None]
        logits = logits.masked_fill((ahead < -window[0]) | (ahead > window[1]), -torch.inf)

        weights, lse[rows] = softmax(torch.cat([logits, sink[:, None].expand(len(logits), -1, 1)], dim=-1))
        out[rows] = torch.einsum("qhgk,khd->qhgd", weights[..., :keys].unflatten(1, (kv_heads, -1)), v).flatten(1, 2)
    return out, lse


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the LSE over the last dimension. A row of -inf gives zeros and -inf."""
    lse = logits.logsumexp(-1)
    return logits.softmax(-1).masked_fill(lse.isneginf()[..., None], 0), lse
