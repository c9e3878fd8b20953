"""Inputs for the attention suites, and neve's calls on them."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import neve
from neve.bench.attention_cases import PACKED_ROW_BYTES, AttentionCase
from neve.bench.timing import Call
from neve.ops.attention.kernels import LATENT_DIM

LATENT_SCALE = 192**-0.5


@dataclass(frozen=True)
class Inputs:
    case: AttentionCase
    q: Tensor
    """[tokens, heads, head dim]"""
    pool: Tensor
    """[pages, K and V, page size, KV heads, head dim]. Dense keys are one page a request; latent ones have no V."""
    page_table: Tensor
    """Padded with zeros."""
    kv_lens: Tensor
    q_offsets: Tensor
    sinks: Tensor | None
    indices: Tensor | None

    def dense(self) -> tuple[Tensor, Tensor, Tensor]:
        k, v = self.pool.unbind(1)
        return self.q.unflatten(0, (len(k), -1)), k, v[..., : self.case.value_dim]

    def queries(self) -> Tensor:
        return self.q.to(self.pool.dtype) if self.case.in_8_bits else self.q

    def latent(self) -> list[Tensor]:
        """The two parts of the queries, then of the cache."""
        return [part.contiguous() for x in (self.queries(), self.pool[:, 0, :, 0]) for part in x.split(LATENT_DIM, -1)]

    def packed(self) -> Tensor:
        latent, rope = self.pool.flatten(0, 3).bfloat16().split(LATENT_DIM, -1)
        cache: Tensor = latent.new_empty(len(self.pool), self.case.page_size, PACKED_ROW_BYTES, dtype=torch.uint8)
        neve.append_latent_(cache, None, latent, rope, torch.arange(len(latent), device=latent.device))
        return cache

    def flat_pages(self) -> tuple[Tensor, Tensor]:
        """Returns where each request's pages start, and the list of them."""
        counts = (self.kv_lens + self.case.page_size - 1) // self.case.page_size
        owned = torch.arange(self.page_table.shape[1], device=counts.device) < counts[:, None]
        return _offsets_of(counts), self.page_table[owned]

    def kv_offsets(self) -> Tensor:
        """Where each request's keys would start, end to end."""
        return _offsets_of(self.kv_lens)


def _offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def draw_inputs(case: AttentionCase, device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> Inputs:
    """Random values in shuffled pages."""
    page_size = case.kv_lens[0] if case.kind in ("dense", "ragged", "backward") else case.page_size
    counts = [-(-length // page_size) for length in case.kv_lens]
    pages, indices = sum(counts), None
    shuffled = torch.randperm(pages, dtype=torch.int32).split(counts)
    page_table = torch.nn.utils.rnn.pad_sequence(list(shuffled), batch_first=True).to(device)
    if case.chosen:
        indices = torch.rand(sum(case.q_lens), case.kv_lens[0], device=device).topk(case.chosen).indices.int()
    randn = functools.partial(torch.randn, dtype=dtype, device=device)
    pool = randn(pages, 1 if case.is_latent else 2, page_size, case.kv_heads, case.head_dim)
    return Inputs(
        case,
        q=randn(sum(case.q_lens), case.heads, case.head_dim),
        pool=pool.to(torch.float8_e4m3fn) if case.fp8 else pool,
        page_table=page_table,
        kv_lens=torch.tensor(case.kv_lens, dtype=torch.int32, device=device),
        q_offsets=torch.tensor([0, *itertools.accumulate(case.q_lens)], dtype=torch.int32, device=device),
        sinks=randn(case.heads) if case.sinks else None,
        indices=indices,
    )


def neve_call(inputs: Inputs) -> Call:
    case = inputs.case
    if case.kind == "dense":
        (q, k, v), block_mask = inputs.dense(), None
        if case.kept_blocks:
            blocks = -(-q.shape[1] // 128)
            block_mask = (
                torch.rand(1, case.heads, blocks, blocks, device=q.device).argsort() < blocks * case.kept_blocks
            )
        return lambda: neve.attention(
            q, k, v, causal=case.causal, window=(case.window, None), softcap=case.softcap, block_mask=block_mask,
            precision="8bit" if case.in_8_bits else None,
        )  # fmt: skip
    if case.kind == "backward":
        options = {"causal": case.causal, "window": (case.window, None), "softcap": case.softcap}
        return backward_call(inputs, functools.partial(neve.attention, deterministic=case.deterministic, **options))
    if case.kind == "ragged":
        q, k, v = (x.flatten(0, 1) for x in inputs.dense())
        return lambda: neve.ragged_attention(q, k, v, inputs.q_offsets, inputs.q_offsets, causal=case.causal)
    if case.is_latent:
        q, q_rope, *parts = inputs.latent()
        cache, rope_cache = (inputs.packed(), None) if case.chosen and case.fp8 else parts
        return lambda: neve.mla_attention(
            q, q_rope, cache, rope_cache, inputs.page_table, inputs.kv_lens, scale=LATENT_SCALE, causal=case.causal,
            q_offsets=inputs.q_offsets if max(case.q_lens) > 1 else None, indices=inputs.indices,
            precision="8bit" if case.in_8_bits else None,
        )  # fmt: skip
    return _paged(inputs, 0, len(case.kv_lens), tree=case.tree)


def backward_call(inputs: Inputs, attend: Callable[..., Any]) -> Call:
    """All three gradients are computed; that of q is returned."""
    operands = [x.contiguous().requires_grad_() for x in inputs.dense()]
    out = attend(*operands)
    d_out = torch.randn(out.shape, dtype=out.dtype, device=out.device)
    return lambda: torch.autograd.grad(out, operands, d_out, retain_graph=True)[0]


def neve_exact(inputs: Inputs) -> Call:
    return neve_call(replace(inputs, case=replace(inputs.case, in_8_bits=False)))


def neve_16_bit(inputs: Inputs) -> Call:
    return neve_call(
        replace(inputs, case=replace(inputs.case, fp8=False, in_8_bits=False), pool=inputs.pool.bfloat16())
    )


def neve_without_tree(inputs: Inputs) -> Call:
    return _paged(inputs, 0, len(inputs.case.kv_lens))


def neve_apart(inputs: Inputs) -> Call:
    """A mixed batch as two calls: its decoding requests, which come first, and then its prompts."""
    decoding = inputs.case.q_lens.index(max(inputs.case.q_lens))
    out = torch.empty_like(inputs.q)
    parts = _paged(inputs, 0, decoding, out=out), _paged(inputs, decoding, len(inputs.case.q_lens), out=out)

    def both() -> Tensor:
        for part in parts:
            part()
        return out

    return both


def _paged(inputs: Inputs, first: int, end: int, *, tree: bool = False, out: Tensor | None = None) -> Call:
    q_lens = inputs.case.q_lens
    tokens, longest = slice(sum(q_lens[:first]), sum(q_lens[:end])), max(q_lens[first:end])
    q, (k_cache, v_cache) = inputs.queries()[tokens], inputs.pool.unbind(1)
    page_table, kv_lens = inputs.page_table[first:end], inputs.kv_lens[first:end]
    q_offsets = inputs.q_offsets[first : end + 1] - tokens.start if longest > 1 else None
    # A chain costs what any tree does, and gives a result that can be compared.
    chain = torch.ones(longest, longest, dtype=torch.bool, device=q.device).tril().repeat(end, 1) if tree else None
    own_out = None if out is None else out[tokens]
    return lambda: neve.paged_attention(
        q, k_cache, v_cache, page_table, kv_lens, q_offsets=q_offsets, causal=inputs.case.causal, max_q_len=longest,
        window=(inputs.case.window, None), softcap=inputs.case.softcap, sinks=inputs.sinks, tree_mask=chain,
        out=own_out, precision="8bit" if inputs.case.in_8_bits else None,
    )  # fmt: skip
