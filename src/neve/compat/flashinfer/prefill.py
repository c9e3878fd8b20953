"""`flashinfer.prefill`"""

import functools
from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.batches import even_offsets
from neve.compat.flashinfer.attend import (
    KvCache,
    Scale,
    attend,
    attend_one_page,
    block_scales,
    positional_scales,
    scale_product,
    token_major,
)
from neve.compat.flashinfer.page_tables import attend_by_table
from neve.compat.flashinfer.wrapper import PagedWrapper, Wrapper
from neve.compat.refusals import refuse
from neve.ops.extras.packbits import packbits


def single_prefill_with_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, scale_q: Tensor | None = None, scale_k: Tensor | None = None,
    scale_v: Tensor | None = None, o_dtype: torch.dtype | None = None, custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None, causal: bool = False, kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, sm_scale: float | None = None,
    window_left: int = -1, logits_soft_cap: float | None = None, rope_scale: float | None = None,
    rope_theta: float | None = None, backend: str = "auto", return_lse: bool = False,
    kv_cache_sf: tuple[Tensor, Tensor] | None = None, k_scale: Scale = None, v_scale: Scale = None,
) -> Any:  # fmt: skip
    k, v = token_major(k, kv_layout), token_major(v, kv_layout)
    options: dict[str, Any] = {
        "causal": causal and custom_mask is None and packed_custom_mask is None, "pos_encoding_mode": pos_encoding_mode,
        "window_left": window_left, "logits_soft_cap": logits_soft_cap, "sm_scale": sm_scale, "rope_scale": rope_scale,
        "rope_theta": rope_theta, "q_scale": scale_q, "k_scale": scale_product(scale_k, k_scale),
        "v_scale": scale_product(scale_v, v_scale), "o_dtype": o_dtype, "return_lse": return_lse,
    }  # fmt: skip
    if custom_mask is not None and packed_custom_mask is None:
        custom_mask = custom_mask.reshape(len(q), len(k)).bool().contiguous()
    if k.itemsize > 1 and packed_custom_mask is None:
        results = attend(neve.attention, q[None], k[None], v[None], mask=custom_mask, **options)
        return (results[0][0], results[1][0]) if return_lse else results[0]

    if custom_mask is not None and packed_custom_mask is None:
        packed_custom_mask = packbits(custom_mask.flatten(), bitorder="little")
    if packed_custom_mask is not None:
        options |= {"packed_mask": packed_custom_mask, "mask_offsets": even_offsets(1, 0, q.device)}
    options |= _token_block_scales(kv_cache_sf, kv_layout)
    return attend_one_page(q, k, v, q_offsets=even_offsets(1, len(q), q.device), **options)


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)


def _token_block_scales(scales: tuple[Tensor, Tensor] | None, kv_layout: str) -> dict[str, Tensor]:
    """Views the block scales as those of pages of one token."""
    return block_scales(scales and (token_major(scales[0], kv_layout), token_major(scales[1], kv_layout)), "NHD")


class BatchPrefillWithPagedKVCacheWrapper(PagedWrapper):
    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None, paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None, mask_indptr_buf: Tensor | None = None, backend: str = "auto",
        **others: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, backend, others, qo_indptr=qo_indptr_buf,
            paged_kv_indptr=paged_kv_indptr_buf, paged_kv_indices=paged_kv_indices_buf,
            paged_kv_last_page_len=paged_kv_last_page_len_buf,
        )  # fmt: skip
        self._custom_mask_buf, self._mask_indptr_buf = custom_mask_buf, mask_indptr_buf

    def plan(
        self, qo_indptr: Tensor, paged_kv_indptr: Tensor, paged_kv_indices: Tensor, paged_kv_last_page_len: Tensor,
        num_qo_heads: int, num_kv_heads: int, head_dim_qk: int, page_size: int, head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None, causal: bool = False,
        pos_encoding_mode: str = "NONE", *, seq_lens: Tensor | None = None, **options: Any,
    ) -> None:  # fmt: skip
        self._plan_options(causal=causal, pos_encoding_mode=pos_encoding_mode, **options)
        self._plan_pages(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_kv_heads, page_size, seq_lens)
        self._plan_queries(qo_indptr)
        self._plan_mask(custom_mask, packed_custom_mask, self._kv_lens_buf)
        self._is_planned = True

    begin_forward = plan

    def forward(
        self, q: Tensor, paged_kv_cache: KvCache, causal: bool = False, pos_encoding_mode: str = "NONE", **options: Any
    ) -> Any:
        return self._forward((q, paged_kv_cache), causal=causal, pos_encoding_mode=pos_encoding_mode, **options)


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def __init__(
        self, *arguments: Any, pos_encoding_mode: str = "NONE", head_dim_qk: int = 128, head_dim_vo: int = 128,
        window_left: int = -1, **options: Any,
    ) -> None:  # fmt: skip
        """The head dims and the window choose FlashInfer's kernel. The plan's are what count."""
        refuse(pos_encoding_mode=pos_encoding_mode != "NONE")
        super().__init__(*arguments, **options)

    def run(  # type: ignore[override]
        self, q: Tensor, paged_kv_cache: KvCache, sinks: Tensor, sm_scale: float, **options: Any
    ) -> Any:
        return super().run(q, paged_kv_cache, sinks=sinks, sm_scale=sm_scale, **options)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    _kv_indptr_buf: Tensor

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None, mask_indptr_buf: Tensor | None = None, backend: str = "auto",
        **others: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            backend,
            others,
            qo_indptr=qo_indptr_buf,
            kv_indptr=kv_indptr_buf,
        )
        self._custom_mask_buf, self._mask_indptr_buf = custom_mask_buf, mask_indptr_buf

    def plan(
        self, qo_indptr: Tensor, kv_indptr: Tensor, num_qo_heads: int, num_kv_heads: int, head_dim_qk: int,
        head_dim_vo: int | None = None, custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None,
        causal: bool = False, pos_encoding_mode: str = "NONE", *, seq_lens: Tensor | None = None, **options: Any,
    ) -> None:  # fmt: skip
        """`seq_lens` repeats what `kv_indptr` says."""
        self._plan_options(causal=causal, pos_encoding_mode=pos_encoding_mode, **options)
        self._keep(kv_indptr=kv_indptr)
        self._plan_queries(qo_indptr)
        self._plan_mask(custom_mask, packed_custom_mask, self._kv_indptr_buf.diff())
        self._is_planned = True

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *scales: Scale,
        kv_cache_sf: tuple[Tensor, Tensor] | None = None,
        **options: Any,
    ) -> Any:
        self._check_planned()
        options |= positional_scales(q, scales, options)
        k, v = token_major(k, self._kv_layout), token_major(v, self._kv_layout)
        q_offsets, kv_offsets = self._qo_indptr_buf, self._kv_indptr_buf
        if k.itemsize > 1:
            return self._attend(neve.ragged_attention, q, (k, v, q_offsets, kv_offsets), {}, **options)
        # Only the paged operator reads quantised keys.
        tensors = k[:, None], v[:, None], torch.arange(len(k), device=k.device), kv_offsets.diff()
        layout = {
            "q_offsets": q_offsets,
            "page_offsets": kv_offsets,
            **_token_block_scales(kv_cache_sf, self._kv_layout),
        }
        return self._attend(neve.paged_attention, q, tensors, layout, **options)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, pos_encoding_mode: str = "NONE", **options: Any
    ) -> Any:
        return self._forward((q, k, v), causal=causal, pos_encoding_mode=pos_encoding_mode, **options)


def trtllm_batch_context_with_kv_cache(
    query: Tensor, kv_cache: KvCache, workspace_buffer: Tensor, block_tables: Tensor, seq_lens: Tensor, max_q_len: int,
    max_kv_len: int, bmm1_scale: float | Tensor, bmm2_scale: float | Tensor, batch_size: int, cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor, window_left: int = -1, **options: Any,
) -> Any:  # fmt: skip
    return attend_by_table(
        query, kv_cache, block_tables, seq_lens, cum_seq_lens_q, max_q_len, bmm1_scale, bmm2_scale, window_left,
        **options,
    )  # fmt: skip
