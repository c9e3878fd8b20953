"""Inputs for the decode suites, and neve's call on them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

import neve
from neve.bench.cases import DecodeCase
from neve.bench.timing import Call


@dataclass(frozen=True)
class DecodeInputs:
    case: DecodeCase
    q: Tensor
    pool: Tensor
    """[pages, K and V, page size, KV heads, head dim]"""
    page_table: Tensor
    """Padded with zeros."""
    kv_lens: Tensor

    @property
    def page_counts(self) -> Tensor:
        return (self.kv_lens + self.case.page_size - 1) // self.case.page_size

    @property
    def q_offsets(self) -> Tensor:
        return torch.arange(0, len(self.q) + 1, self.case.queries, dtype=torch.int32, device=self.q.device)


def draw_inputs(case: DecodeCase, device: str = "cuda") -> DecodeInputs:
    """Random bfloat16 values in shuffled pages."""
    counts = [-(-length // case.page_size) for length in case.kv_lens]
    shuffled = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    pool = randn(sum(counts), 2, case.page_size, case.kv_heads, case.head_dim)
    return DecodeInputs(
        case,
        q=randn(len(counts) * case.queries, case.heads, case.head_dim),
        pool=pool.to(torch.float8_e4m3fn) if case.fp8 else pool,
        page_table=torch.nn.utils.rnn.pad_sequence(list(shuffled), batch_first=True).to(device),
        kv_lens=torch.tensor(case.kv_lens, dtype=torch.int32, device=device),
    )


def neve_decode(inputs: DecodeInputs) -> Call:
    k_cache, v_cache = inputs.pool.unbind(1)
    q_offsets = inputs.q_offsets if inputs.case.queries > 1 else None
    return lambda: neve.paged_attention(
        inputs.q, k_cache, v_cache, inputs.page_table, inputs.kv_lens, q_offsets=q_offsets
    )
