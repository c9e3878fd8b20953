"""`flashinfer.decode`"""

from typing import Any

import torch
from torch import Tensor

from neve.compat.batches import even_offsets
from neve.compat.flashinfer.attend import KvCache, Scale, attend_one_page, token_major
from neve.compat.flashinfer.page_tables import attend_by_table
from neve.compat.flashinfer.wrapper import PagedWrapper


def single_decode_with_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, kv_layout: str = "NHD", pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False, q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None,
    window_left: int = -1, logits_soft_cap: float | None = None, sm_scale: float | None = None,
    rope_scale: float | None = None, rope_theta: float | None = None, return_lse: bool = False,
) -> Any:  # fmt: skip
    results = attend_one_page(
        q[None], token_major(k, kv_layout), token_major(v, kv_layout), causal=True,
        pos_encoding_mode=pos_encoding_mode, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, window_left=window_left,
        logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
        return_lse=return_lse,
    )  # fmt: skip
    return (results[0][0], results[1][0]) if return_lse else results[0]


class BatchDecodeWithPagedKVCacheWrapper(PagedWrapper):
    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        use_tensor_cores: bool = False, paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None, paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto", **others: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, backend, others, paged_kv_indptr=paged_kv_indptr_buffer,
            paged_kv_indices=paged_kv_indices_buffer, paged_kv_last_page_len=paged_kv_last_page_len_buffer,
        )  # fmt: skip
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, num_qo_heads: int, num_kv_heads: int,
        head_dim: int, page_size: int, pos_encoding_mode: str = "NONE", window_left: int = -1,
        logits_soft_cap: float | None = None, q_data_type: str | torch.dtype | None = None,
        kv_data_type: str | torch.dtype | None = None, *, seq_lens: Tensor | None = None, q_len_per_req: int = 1,
        is_causal: bool | None = None, _in_buffers: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        if q_len_per_req < 1:
            raise ValueError(f"q_len_per_req must be at least 1, not {q_len_per_req}")
        frozen = self._use_cuda_graph and self._max_q_len is not None
        if frozen and q_len_per_req != self._max_q_len:
            raise ValueError(f"with use_cuda_graph q_len_per_req is frozen at {self._max_q_len}, not {q_len_per_req}")
        self._plan_options(
            causal=is_causal is not False, pos_encoding_mode=pos_encoding_mode, window_left=window_left,
            logits_soft_cap=logits_soft_cap, **options,
        )  # fmt: skip
        self._plan_pages(indptr, indices, last_page_len, num_kv_heads, page_size, seq_lens, _in_buffers)
        if not frozen:
            several = q_len_per_req > 1
            self._qo_indptr_buf = even_offsets(len(last_page_len), q_len_per_req, self.device) if several else None
        self._max_q_len, self._rows, self._is_planned = q_len_per_req, len(last_page_len) * q_len_per_req, True

    begin_forward = plan

    def run(
        self, q: Tensor, paged_kv_cache: KvCache, *scales: Scale, q_len_per_req: int | None = None, **options: Any
    ) -> Any:
        self._check_planned()
        if len(q) != self._rows or q_len_per_req not in (None, self._max_q_len):
            raise ValueError(
                f"the plan has q_len_per_req = {self._max_q_len}, which makes {self._rows} rows of q; this call has "
                f"{len(q)} rows" + ("" if q_len_per_req is None else f" and q_len_per_req = {q_len_per_req}")
            )
        return super().run(q, paged_kv_cache, *scales, **options)

    def forward(self, q: Tensor, paged_kv_cache: KvCache, pos_encoding_mode: str = "NONE", **options: Any) -> Any:
        self._check_planned()
        return self._forward((q, paged_kv_cache), causal=self._causal, pos_encoding_mode=pos_encoding_mode, **options)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self, workspace_buffer: Tensor, indptr_buffer: Tensor, indices_buffer: Tensor, last_page_len_buffer: Tensor,
        kv_layout: str = "NHD", use_tensor_cores: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            workspace_buffer, kv_layout, True, use_tensor_cores, indptr_buffer, indices_buffer, last_page_len_buffer
        )


def fast_decode_plan(self: BatchDecodeWithPagedKVCacheWrapper, *arguments: Any, **options: Any) -> None:
    """`plan`, for a caller who has filled the graph's buffers already."""
    options.setdefault("o_data_type", getattr(self, "_o_dtype", None))
    # Engines replace the wrapper's own `plan` with this function.
    BatchDecodeWithPagedKVCacheWrapper.plan(self, *arguments, _in_buffers=self.is_cuda_graph_enabled, **options)


def trtllm_batch_decode_with_kv_cache(
    query: Tensor, kv_cache: KvCache, workspace_buffer: Tensor, block_tables: Tensor, seq_lens: Tensor,
    max_seq_len: int, bmm1_scale: float | Tensor = 1.0, bmm2_scale: float | Tensor = 1.0, window_left: int = -1,
    *, q_len_per_req: int | None = 1, max_q_len: int | None = None, cum_seq_lens_q: Tensor | None = None,
    **options: Any,
) -> Any:  # fmt: skip
    if cum_seq_lens_q is None and q_len_per_req not in (None, 1):
        cum_seq_lens_q, max_q_len = even_offsets(len(seq_lens), q_len_per_req or 1, query.device), q_len_per_req
    return attend_by_table(
        query, kv_cache, block_tables, seq_lens, cum_seq_lens_q, max_q_len, bmm1_scale, bmm2_scale, window_left,
        **options,
    )  # fmt: skip
