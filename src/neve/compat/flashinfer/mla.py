"""`flashinfer.mla`"""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.flashinfer.attend import convert_lse, screen
from neve.compat.flashinfer.wrapper import Buffers


class BatchMLAPagedAttentionWrapper(Buffers):
    _qo_indptr_buf: Tensor
    _kv_indptr_buf: Tensor
    _kv_indices_buf: Tensor
    _kv_len_arr_buf: Tensor

    def __init__(
        self, float_workspace_buffer: Tensor, use_cuda_graph: bool = False, qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None, kv_indices: Tensor | None = None, kv_len_arr: Tensor | None = None,
        backend: str = "auto", **others: Any,
    ) -> None:  # fmt: skip
        screen(others)
        super().__init__(
            float_workspace_buffer, use_cuda_graph, backend, qo_indptr=qo_indptr, kv_indptr=kv_indptr,
            kv_indices=kv_indices, kv_len_arr=kv_len_arr,
        )  # fmt: skip

    def plan(
        self, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor, num_heads: int,
        head_dim_ckv: int, head_dim_kpe: int, page_size: int, causal: bool, sm_scale: float,
        q_data_type: torch.dtype, kv_data_type: torch.dtype, **others: Any,
    ) -> None:  # fmt: skip
        screen(others)
        self._replan(qo_indptr, kv_indptr, kv_len_arr)
        self._keep(kv_indices=kv_indices)
        self._lse_in_base_e = others.get("lse_mode") == "basee"
        self._page_size, self._causal, self._sm_scale, self._is_planned = page_size, causal, sm_scale, True

    def _replan(self, qo_indptr: Tensor, kv_indptr: Tensor, kv_lens: Tensor) -> None:
        """FlashInfer's kernel reads these from its plan, so callers refresh none of their buffers."""
        self._keep(qo_indptr=qo_indptr, kv_indptr=kv_indptr[: len(qo_indptr)], kv_len_arr=kv_lens[: len(qo_indptr) - 1])

    def run(
        self, q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, *, return_lse_base_on_e: bool = False, **others: Any,
    ) -> Any:  # fmt: skip
        screen(others)
        self._check_planned()
        if ckv_cache.shape[1:2] != (self._page_size,):
            raise ValueError(f"the plan has page_size {self._page_size}, but ckv_cache is {list(ckv_cache.shape)}")
        attend: Any = neve.mla_attention
        results = attend(
            q_nope, q_pe, ckv_cache, kpe_cache, self._kv_indices_buf, self._kv_len_arr_buf, causal=self._causal,
            scale=self._sm_scale, q_offsets=self._qo_indptr_buf, page_offsets=self._kv_indptr_buf,
            return_lse=return_lse or lse is not None, out=out,
        )  # fmt: skip
        if isinstance(results, Tensor):
            return results
        lse = convert_lse(results[1], lse, "ln" if return_lse_base_on_e or self._lse_in_base_e else "log2")
        return (results[0], lse) if return_lse else results[0]
