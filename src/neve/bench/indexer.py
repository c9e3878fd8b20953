"""Inputs for the indexer's suite, and the calls of neve and its peers on them."""

from dataclasses import dataclass

import torch
from torch import Tensor

import neve
from neve.bench.gemm_peers import deep_gemm
from neve.bench.indexer_cases import CHOSEN, HEAD_DIM, HEADS, PAGE_SIZE, IndexerCase
from neve.bench.timing import Call


@dataclass(frozen=True)
class Inputs:
    case: IndexerCase
    q: Tensor
    weights: Tensor
    keys: Tensor
    """[pages, page size, head dim]"""
    key_scales: Tensor
    page_table: Tensor
    lens: Tensor
    """How many keys each query sees."""

    def scores_call(self, *, fill: bool) -> Call:
        case, device = self.case, self.q.device
        kv_lens = self.lens.new_full([case.requests], case.keys)
        q_offsets = torch.arange(case.requests + 1, device=device) * case.queries
        return lambda: neve.index_scores(
            self.q, self.weights, self.keys, self.page_table, kv_lens, q_offsets=q_offsets, key_scales=self.key_scales,
            fill=fill,
        )  # fmt: skip


def draw_inputs(case: IndexerCase, device: str = "cuda") -> Inputs:
    tokens, pages = case.requests * case.queries, case.requests * case.keys // PAGE_SIZE
    with torch.device(device):
        return Inputs(
            case,
            q=torch.randn(tokens, HEADS, HEAD_DIM).to(torch.float8_e4m3fn),
            weights=torch.randn(tokens, HEADS),
            keys=torch.randn(pages, PAGE_SIZE, HEAD_DIM).to(torch.float8_e4m3fn),
            key_scales=torch.rand(pages, PAGE_SIZE) + 0.5,
            page_table=torch.randperm(pages, dtype=torch.int32).view(case.requests, -1),
            lens=torch.arange(case.keys - case.queries + 1, case.keys + 1, dtype=torch.int32).repeat(case.requests),
        )


def neve_call(inputs: Inputs) -> Call:
    if inputs.case.operator == "index_scores":
        return inputs.scores_call(fill=False)
    scores = inputs.scores_call(fill=True)()
    return lambda: neve.top_k_indices(scores, CHOSEN, lens=inputs.lens)


def torch_call(inputs: Inputs) -> Call:
    scores = inputs.scores_call(fill=True)()
    return lambda: scores.topk(CHOSEN, sorted=False).indices


def deepgemm_call(inputs: Inputs) -> Call:
    """For a prompt it takes the keys in order. Their gathering is left out of the time, as is its schedule."""
    case, kernels = inputs.case, deep_gemm()
    if case.queries > 2:
        pages, starts = inputs.page_table[0].long(), torch.zeros_like(inputs.lens)
        keys = inputs.keys[pages].flatten(0, 1), inputs.key_scales[pages].flatten()
        return lambda: kernels.fp8_fp4_mqa_logits(
            (inputs.q, None), keys, inputs.weights, starts, inputs.lens, case.keys
        )
    parts = [x.flatten(1).view(torch.uint8) for x in (inputs.keys, inputs.key_scales)]
    cache = torch.cat(parts, 1).view(-1, PAGE_SIZE, 1, HEAD_DIM + 4)
    q, lens = (x.unflatten(0, (case.requests, -1)) for x in (inputs.q, inputs.lens))
    schedule = kernels.get_paged_mqa_logits_metadata(lens, PAGE_SIZE, kernels.get_num_sms())
    return lambda: kernels.fp8_fp4_paged_mqa_logits(
        (q, None), cache, inputs.weights, lens, inputs.page_table, schedule, case.keys
    )


def comparable(inputs: Inputs, result: Tensor) -> Tensor:
    """Scores that are not seen may hold anything, and the choice may be in any order."""
    if inputs.case.operator == "top_k_indices":
        return result.sort().values
    return result.where(torch.arange(result.shape[1], device=result.device) < inputs.lens[:, None], 0)
