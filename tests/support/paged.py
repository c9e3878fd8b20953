"""Ragged batches in a paged cache, and an oracle that knows nothing of pages."""

import itertools
from dataclasses import dataclass

import torch

import neve
from tests.support.accuracy import assert_lse_close, assert_within_bound
from tests.support.memory import Embedded, poisoned, poisoned_allocations


def dense_attention(
    q,
    k,
    v,
    dtype,
    *,
    causal=True,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    k_scale=1.0,
    v_scale=1.0,
    present=None,
):
    """One request's output and LSE, with every step in `dtype`. `present` masks keys."""
    queries, heads, width = q.shape

    def per_query_head(x, factor):
        x = x.to(dtype) * torch.as_tensor(factor, device=q.device).reshape(-1, 1).to(dtype)
        return x.repeat_interleave(heads // x.shape[1], dim=1).transpose(0, 1)

    logits = (q.to(dtype) * (width**-0.5 if scale is None else scale)).transpose(0, 1) @ per_query_head(k, k_scale).mT
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    left, right = window or (None, None)
    own = len(k) - queries
    visible = torch.ones(queries, len(k), dtype=torch.bool, device=q.device)
    if causal or right is not None:
        visible = visible.tril(own + (0 if causal else right))
    if left is not None:
        visible = visible.triu(own - left)
    if present is not None:
        visible &= present
    logits = logits.where(visible, -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.to(dtype).view(-1, 1, 1).expand(-1, queries, 1)], dim=-1)
    weights = logits.softmax(-1).nan_to_num()[..., : len(k)]
    return (weights @ per_query_head(v, v_scale)).transpose(0, 1), logits.logsumexp(-1).T


def offsets(counts, device):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)


@dataclass
class Batch:
    """Each request's queries, keys and values, as [tokens, heads, head dim]."""

    q: list
    k: list
    v: list

    @classmethod
    def random(
        cls,
        device,
        kv_lens,
        q_lens=None,
        *,
        heads=(8, 2),
        width=128,
        v_width=None,
        dtype=torch.bfloat16,
        cache_dtype=None,
        seed=0,
    ):
        generator = torch.Generator(device).manual_seed(seed)

        def draw(lengths, *shape, dtype, spread=1):
            values = spread * torch.randn(sum(lengths), *shape, generator=generator, device=device)
            return list(values.to(dtype).split(lengths))

        # Logits spread widely enough that a misplaced key shows.
        return cls(
            draw(q_lens or [1] * len(kv_lens), heads[0], width, dtype=dtype, spread=2),
            draw(kv_lens, heads[1], width, dtype=cache_dtype or dtype),
            draw(kv_lens, heads[1], v_width or width, dtype=cache_dtype or dtype),
        )

    def select(self, requests):
        return Batch(*([tensors[i] for i in requests] for tensors in (self.q, self.k, self.v)))

    def paged(self, page_size=16, *, flat=False, head_major=False, table_width=0, pages=0):
        """paged_attention's arguments. Pages are shuffled, unused space is NaN, and unused table entries are -1."""
        device = self.q[0].device
        counts = [-(-len(k) // page_size) for k in self.k]
        pages = max(pages, sum(counts) + 2)
        shuffled = torch.randperm(pages, generator=torch.Generator().manual_seed(1))[: sum(counts)]
        table = torch.full((len(counts), max(*counts, table_width)), -1)
        for row, owned in zip(table, shuffled.split(counts), strict=True):
            row[: len(owned)] = owned
        page = torch.cat([row.repeat_interleave(page_size)[: len(k)] for row, k in zip(table, self.k, strict=True)])
        offset = torch.cat([torch.arange(len(k)) % page_size for k in self.k])

        arguments = {"q": torch.cat(self.q)}
        for name, rows in (("k_cache", torch.cat(self.k)), ("v_cache", torch.cat(self.v))):
            _, heads, width = rows.shape
            if head_major:
                cache = poisoned((pages, heads, page_size, width), rows.dtype, device).transpose(1, 2)
            else:
                cache = poisoned((pages, page_size, heads, width), rows.dtype, device)
            cache[page.to(device), offset.to(device)] = rows
            arguments[name] = cache
        arguments["page_table"] = (shuffled if flat else table).to(device, torch.int32)
        arguments["kv_lens"] = torch.tensor([len(k) for k in self.k], dtype=torch.int32, device=device)
        if any(len(q) != 1 for q in self.q):
            arguments["q_offsets"] = offsets(map(len, self.q), device)
        if flat:
            arguments["page_offsets"] = offsets(counts, device)
        return arguments

    def assert_matches(self, out, lse, *, present=None, **options):
        """Request by request, so that a short one's large values cannot hide a long one's errors."""
        options.pop("batch_invariant", None)
        lengths = [len(q) for q in self.q]
        for i, (own_out, own_lse) in enumerate(zip(out.split(lengths), lse.split(lengths), strict=True)):
            request = self.q[i], self.k[i], self.v[i]
            options["present"] = present and present[i]
            exact_out, exact_lse = dense_attention(*request, torch.float64, **options)
            assert_within_bound(own_out, exact_out, dense_attention(*request, out.dtype, **options)[0])
            assert_lse_close(own_lse, exact_lse)

    def check(self, arguments=None, **options):
        out, lse = attend(arguments or self.paged(), **options)
        self.assert_matches(out, lse, **options)
        return out, lse


def attend(arguments, **options):
    """The output and LSE, written over NaN and between guards."""
    q = arguments["q"]
    out = Embedded(poisoned((*q.shape[:2], arguments["v_cache"].shape[3]), q.dtype, q.device))
    with poisoned_allocations():
        returned, lse = neve.paged_attention(**arguments, **options, return_lse=True, out=out.view)
    assert returned is out.view
    out.assert_guards_intact()
    return returned, lse
