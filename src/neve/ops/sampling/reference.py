"""Sampling in plain PyTorch. The kernels draw the same tokens, but where rounding decides."""

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.sampling.filters import CHUNK, LARGEST_DIRECT_K, MASK_BITS, SETTINGS, Filters
from neve.ops.sampling.random import DIRECT_DRAW, PROPOSALS, Random
from neve.runtime.checks import SMALLEST_NORMAL


def invert(weights: Tensor, fractions: Tensor) -> Tensor:
    """The places at which the running sums of `weights` pass these fractions of their totals."""
    sums = weights.cumsum(-1)
    return torch.searchsorted(sums, fractions * sums[..., -1:], right=True).clamp(max=weights.shape[-1] - 1)


def _settings_of_rows(filters: Filters[Tensor], requests: int, nodes: int) -> list[Tensor]:
    settings = []
    for name, constant in zip(SETTINGS, filters.constants(), strict=True):
        dtype, tensor = torch.int64 if name == "top_k" else torch.float32, getattr(filters, name)
        values = torch.tensor(constant, dtype=dtype) if tensor is None else tensor.to(dtype)
        settings.append(values.expand(requests).repeat_interleave(nodes))
    return settings


class Filtered:
    """What the filters keep of rows of logits or probabilities. Each request has `nodes` adjacent rows."""

    def __init__(self, rows: Tensor, filters: Filters[Tensor], nodes: int = 1) -> None:
        temperature, top_k, top_p, min_p = _settings_of_rows(filters, len(rows) // nodes, nodes)
        probs = filters.from_probs
        values, width = rows.double(), rows.shape[-1]
        if filters.allowed is not None:
            ids = torch.arange(width)
            bits = filters.allowed.flatten(0, -2)[:, ids // MASK_BITS] >> ids % MASK_BITS & 1
            values = values.masked_fill(bits == 0, -torch.inf)
        if not probs:  # A logit of +inf, which is what a float16 overflow leaves, counts as the largest finite one.
            values = values.clamp(max=torch.finfo(torch.promote_types(rows.dtype, torch.float32)).max)
        masked = values < SMALLEST_NORMAL if probs else values == -torch.inf
        self.valid = values.amax(-1).isfinite() & ~masked.all(-1)
        values, masked = values.where(self.valid[:, None], 1), masked & self.valid[:, None]
        greedy, top = ~(temperature > 0), values.amax(-1, keepdim=True)
        weights = values / top if probs else ((values - top) / temperature.where(~greedy, 1)[:, None]).exp()
        self._weights = weights.masked_fill(masked, 0)

        values, self._ids = values.sort(descending=True, stable=True)
        weights, rank = self._weights.gather(-1, self._ids), torch.arange(width).expand(values.shape)
        if filters.keep_ties:
            rank = torch.searchsorted((-values).contiguous(), (-values).contiguous())
        k = top_k.where((top_k > 0) & (top_k < width), width).where(~greedy, 1)
        self._draws_directly = (k < width) & (k <= LARGEST_DIRECT_K)
        in_k, in_min_p = rank < k[:, None], ~(weights < min_p.clamp(max=1)[:, None])
        counted = {"top_k_first": in_k, "min_p_first": in_k & in_min_p, "joint": rank >= 0}[filters.order]
        limit = top_p * (weights * counted).sum(-1).float()
        before = F.pad(weights.cumsum(-1), (1, -1)).gather(-1, rank)
        in_p = (before < limit[:, None]) | (rank == 0) | ~(top_p < 1)[:, None]
        self.kept = torch.empty_like(masked).scatter_(-1, self._ids, in_k & in_min_p & in_p) & ~masked

    def probabilities(self) -> Tensor:
        weights = self._weights * self.kept
        return (weights / weights.sum(-1, keepdim=True)).where(self.valid[:, None], torch.nan)

    def draw(self, random: Random) -> Tensor:
        in_order = (self._weights * self.kept).gather(-1, self._ids)
        direct = self._ids.gather(-1, invert(in_order, random.fractions(DIRECT_DRAW)[0]))
        proposals = self._propose(*random.fractions(*range(PROPOSALS)))
        usable = self.kept.gather(-1, proposals) & ~self._draws_directly[:, None]
        first_usable = F.pad(usable, (0, 1), value=True).byte().argmax(-1, keepdim=True)
        return torch.cat([proposals, direct], -1).gather(-1, first_usable)[:, 0] * self.valid

    def _propose(self, for_chunks: Tensor, for_tokens: Tensor) -> Tensor:
        size = min(CHUNK, self._weights.shape[-1])
        chunks = F.pad(self._weights, (0, -self._weights.shape[-1] % size)).unflatten(-1, (-1, size))
        chosen = invert(chunks.sum(-1), for_chunks)
        return chosen * size + invert(chunks[torch.arange(len(chunks))[:, None], chosen], for_tokens[..., None])[..., 0]
