"""`flashinfer.cascade`: attention over several sets of keys, merged."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.flashinfer.attend import LOG2_E, KvCache
from neve.compat.flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
from neve.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper, single_prefill_with_kv_cache


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    v, s = neve.merge_attention(v_a, s_a.float() / LOG2_E, v_b, s_b.float() / LOG2_E)
    return v, s.mul_(LOG2_E)


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    merged_v, merged_s = merge_state(v, s, v_other, s_other)
    v.copy_(merged_v if mask is None else merged_v.where(mask.bool()[:, None, None], v))
    s.copy_(merged_s if mask is None else merged_s.where(mask.bool()[:, None], s))


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    rows = (len(v), *v.shape[2:])
    merged = v.new_zeros(rows, dtype=torch.float32), v.new_full(rows[:-1], -torch.inf, dtype=torch.float32)
    for state in zip(v.float().unbind(1), (s.float() / LOG2_E).unbind(1), strict=True):
        merged = neve.merge_attention(*merged, *state)
    return merged[0].to(v.dtype), merged[1].mul_(LOG2_E)


class MultiLevelCascadeAttentionWrapper:
    def __init__(
        self, num_levels: int, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None, paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:  # fmt: skip
        lists = qo_indptr_buf_arr, paged_kv_indptr_buf_arr, paged_kv_indices_buf_arr, paged_kv_last_page_len_buf_arr
        self.is_cuda_graph_enabled, self._levels = use_cuda_graph, []
        for level in range(num_levels):
            buffers: list[Any] = [None if levels is None else levels[level] for levels in lists]
            self._levels.append(
                BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout, use_cuda_graph, *buffers)
            )

    def plan(
        self, qo_indptr_arr: Sequence[Tensor], paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor], paged_kv_last_page_len: Sequence[Tensor], num_qo_heads: int,
        num_kv_heads: int, head_dim: int, page_size: int, causal: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        lists = qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len
        sizes = num_qo_heads, num_kv_heads, head_dim, page_size
        for level, queries, offsets, pages, last in zip(self._levels, *lists, strict=True):
            level.plan(queries, offsets, pages, last, *sizes, causal=causal and level is self._levels[-1], **options)

    def run(self, q: Tensor, paged_kv_cache: KvCache) -> Tensor:
        states = [level.run(q, paged_kv_cache, return_lse=True, lse_base="ln") for level in self._levels]
        out: Tensor = functools.reduce(lambda a, b: neve.merge_attention(*a, *b), states)[0]
        return out

    begin_forward, forward = plan, run


class _SharedPrefixWrapper:
    """Every request also sees one prefix, which is not in pages."""

    _own_keys: Any

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._unique, self._kv_layout = self._own_keys(float_workspace_buffer, kv_layout), kv_layout
        self.begin_forward, self.end_forward = self._unique.plan, self._unique.end_forward
        self.reset_workspace_buffer = self._unique.reset_workspace_buffer

    def _attend(
        self, q: Tensor, k_shared: Tensor, v_shared: Tensor, cache: KvCache, sm_scale: float | None, **options: Any
    ) -> Tensor:
        shared = single_prefill_with_kv_cache(
            q, k_shared, v_shared, kv_layout=self._kv_layout, sm_scale=sm_scale, return_lse=True
        )
        return merge_state(*shared, *self._unique.forward_return_lse(q, cache, sm_scale=sm_scale, **options))[0]


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_SharedPrefixWrapper):
    _own_keys = BatchDecodeWithPagedKVCacheWrapper

    def forward(self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: KvCache) -> Tensor:
        return self._attend(q, k_shared, v_shared, unique_kv_cache, None)


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_SharedPrefixWrapper):
    _own_keys = BatchPrefillWithPagedKVCacheWrapper

    def forward(
        self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: KvCache, causal: bool = False,
        use_fp16_qk_reduction: bool = False, sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:  # fmt: skip
        """As in FlashInfer, nothing is rotated here, so RoPE's arguments have no effect."""
        return self._attend(q, k_shared, v_shared, unique_kv_cache, sm_scale, causal=causal)
