"""Batches of requests in each layout, and an oracle that knows nothing of layouts."""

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
    alibi_slopes=None,
    mask=None,
):
    """One request's output and LSE, with every step in `dtype`. `mask` broadcasts to [heads, queries, keys]."""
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
    if alibi_slopes is not None:
        distances = torch.arange(len(k), device=q.device) - torch.arange(own, len(k), device=q.device)[:, None]
        logits = logits - alibi_slopes.to(dtype).view(-1, 1, 1) * distances.abs().to(dtype)
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        logits = logits + mask.to(dtype)
    logits = logits.where(visible, -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.to(dtype).view(-1, 1, 1).expand(-1, queries, 1)], dim=-1)
    # Rows without a key are set aside, as their gradients would be NaN.
    unattended = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(unattended, 0)
    weights = logits.softmax(-1).masked_fill(unattended, 0)[..., : len(k)]
    lse = logits.logsumexp(-1).masked_fill(unattended[..., 0], -torch.inf)
    return (weights @ per_query_head(v, v_scale)).transpose(0, 1), lse.T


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

    def ragged(self, gap=0):
        """ragged_attention's arguments. `gap` rows of NaN follow each request's keys, which then need `kv_lens`."""
        device = self.q[0].device
        arguments = {"q": torch.cat(self.q), "q_offsets": offsets(map(len, self.q), device)}
        for name, requests in (("k", self.k), ("v", self.v)):
            filler = poisoned((gap, *requests[0].shape[1:]), requests[0].dtype, device)
            arguments[name] = torch.cat([rows for own in requests for rows in (own, filler)])
        arguments["kv_offsets"] = offsets([len(k) + gap for k in self.k], device)
        if gap:
            arguments["kv_lens"] = torch.tensor([len(k) for k in self.k], device=device)
        return arguments

    def dense(self, head_major=False):
        """attention's arguments, for requests of one size."""
        arguments = {"q": torch.stack(self.q), "k": torch.stack(self.k), "v": torch.stack(self.v)}
        if head_major:
            return {name: x.transpose(1, 2).contiguous().transpose(1, 2) for name, x in arguments.items()}
        return arguments

    def assert_matches(self, out, lse, *, masks=None, alibi_slopes=None, **options):
        """Request by request, so that a short one's large values cannot hide a long one's errors."""
        for ignored in ("batch_invariant", "max_q_len"):
            options.pop(ignored, None)
        if out.dim() == 4:
            out, lse = out.flatten(0, 1), lse.flatten(0, 1)
        lengths = [len(q) for q in self.q]
        for i, (own_out, own_lse) in enumerate(zip(out.split(lengths), lse.split(lengths), strict=True)):
            request = self.q[i], self.k[i], self.v[i]
            options["mask"] = None if masks is None else masks[i]
            if alibi_slopes is not None:
                options["alibi_slopes"] = alibi_slopes.expand(len(lengths), -1)[i]
            exact_out, exact_lse = dense_attention(*request, torch.float64, **options)
            assert_within_bound(own_out, exact_out, dense_attention(*request, out.dtype, **options)[0])
            assert_lse_close(own_lse, exact_lse)

    def check(self, arguments=None, **options):
        out, lse = attend(arguments or self.paged(), **options)
        self.assert_matches(out, lse, **options)
        return out, lse


def attend(arguments, operator=None, **options):
    """The output and LSE of the operator that takes these arguments, written over NaN and between guards.

    Like the oracle, it is causal by default.
    """
    q = arguments["q"]
    if "page_table" in arguments:
        operator, width = operator or neve.paged_attention, arguments["v_cache"].shape[-1]
        width *= 2 if "v_block_scales" in arguments else 1
    else:
        operator, width = (
            operator or (neve.attention if q.dim() == 4 else neve.ragged_attention),
            arguments["v"].shape[-1],
        )
    out = Embedded(poisoned((*q.shape[:-1], width), torch.bfloat16 if q.itemsize == 1 else q.dtype, q.device))
    with poisoned_allocations():
        returned, lse = operator(**arguments, **{"causal": True, **options}, return_lse=True, out=out.view)
    assert returned is out.view
    out.assert_guards_intact()
    return returned, lse


def draw_indices(batch, count):
    """So many positions for each query, some of them -1 or past its request; and the masks that they mean."""
    indices, masks = [], []
    for q, k in zip(batch.q, batch.k, strict=True):
        choices = max(len(k), count) + count // 4
        own = torch.rand(len(q), choices).topk(count).indices
        masks.append(torch.zeros(len(q), choices, dtype=torch.bool).scatter(1, own, True)[:, : len(k)].to(q.device))
        indices.append(own.masked_fill((own >= len(k)) & (own % 2 == 0), -1))
    return torch.cat(indices).to(batch.q[0].device, torch.int32), masks


def assert_unattended(out, lse):
    assert (out == 0).all() and lse.isneginf().all()
