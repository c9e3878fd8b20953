"""The scores of DeepSeek's indexer, which DeepGEMM calls MQA logits."""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.batches import even_offsets, whole_rows
from neve.compat.refusals import refuse, screen

_SCALE_BYTES = 4


def fp8_mqa_logits(
    q: Tensor, kv: tuple[Tensor, Tensor], weights: Tensor, cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor,
    clean_logits: bool = True, **options: Any,
) -> Tensor:  # fmt: skip
    screen(options, unused=(), switches=("max_seqlen_k",), defaults={"logits_dtype": torch.float32})
    keys, scales = kv
    if len(keys) == 0:
        return weights.new_empty(len(q), 0)
    # The keys are the one page of one request.
    page_table, kv_lens = cu_seq_len_k_end.new_zeros(1, 1), cu_seq_len_k_end.new_full([1], len(keys))
    return neve.index_scores(
        q, weights, keys[None], page_table, kv_lens, q_offsets=even_offsets(1, len(q), q.device),
        key_scales=scales.view(1, -1), starts=cu_seq_len_k_start, lens=cu_seq_len_k_end, fill=clean_logits,
    )  # fmt: skip


def get_paged_mqa_logits_metadata(context_lens: Tensor, block_kv: int, num_sms: int, **options: Any) -> Tensor:
    """neve schedules within the call. Engines copy this into their graphs' buffers, so it has DeepGEMM's shape."""
    screen(options, unused=(), switches=("indices",))
    return context_lens.new_zeros(num_sms + 1, 2)


def fp8_paged_mqa_logits(
    q: Tensor, kv_cache: Tensor, weights: Tensor, context_lens: Tensor, block_table: Tensor, schedule_meta: Any,
    max_context_len: int, clean_logits: bool = False, **options: Any,
) -> Tensor:  # fmt: skip
    """A page of `kv_cache` holds all its keys' codes, and then their scales."""
    screen(options, unused=(), switches=("indices",), defaults={"logits_dtype": torch.float32})
    (requests, queries, _, width), page_size = q.shape, kv_cache.shape[1]
    codes, scales = kv_cache.view(torch.uint8).flatten(1).split([page_size * width, page_size * _SCALE_BYTES], 1)
    has_lens = context_lens.dim() == 2
    return neve.index_scores(
        q.flatten(0, 1), weights, codes.view(q.dtype).unflatten(1, (page_size, width)), whole_rows(block_table),
        context_lens.amax(1) if has_lens else context_lens, q_offsets=even_offsets(requests, queries, q.device),
        key_scales=scales.view(torch.float32), lens=context_lens.flatten() if has_lens else None, fill=clean_logits,
        out=weights.new_empty(requests * queries, max_context_len, dtype=torch.float32),
    )  # fmt: skip


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None], kv: tuple[Tensor, Tensor], weights: Tensor, cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor, **options: Any,
) -> Tensor:  # fmt: skip
    return fp8_mqa_logits(_in_fp8(q), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, **options)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None], kv_cache: Tensor, weights: Tensor, context_lens: Tensor, block_table: Tensor,
    schedule_meta: Any, max_context_len: int, **options: Any,
) -> Tensor:  # fmt: skip
    return fp8_paged_mqa_logits(
        _in_fp8(q), kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, **options
    )


def _in_fp8(q: tuple[Tensor, Tensor | None]) -> Tensor:
    refuse(**{"q in FP4": q[1]})
    return q[0]
