"""`flashinfer.sparse`"""

from typing import Any

import torch
from torch import Tensor

from neve.compat.batches import owners
from neve.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from neve.compat.refusals import refuse
from neve.runtime.arrays import ceil_div


class BlockSparseAttentionWrapper:
    """Each row of blocks is a request, whose pages are its blocks of keys."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self._paged = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, backend=backend)
        self._page_size = 1

    def plan(
        self, indptr: Tensor, indices: Tensor, M: int, N: int, R: int, C: int, num_qo_heads: int, num_kv_heads: int,
        head_dim: int, mask: Tensor | None = None, packed_mask: Tensor | None = None, causal: bool = False, *,
        block_mask: Tensor | None = None, **options: Any,
    ) -> None:  # fmt: skip
        refuse(block_mask=block_mask)
        if N % C or len(indptr) != ceil_div(M, R) + 1:
            raise ValueError(f"indptr has {len(indptr) - 1} rows, and blocks of {R} x {C} do not tile {M} x {N} so")
        q_offsets = (R * torch.arange(len(indptr), dtype=torch.int32, device=indptr.device)).clamp(max=M)
        self._page_size = C
        self._paged.plan(
            q_offsets, indptr, indices, torch.full_like(indptr[1:], C), num_qo_heads, num_kv_heads, head_dim, C,
            custom_mask=None if mask is None else _by_query(mask, indptr), packed_custom_mask=packed_mask,
            causal=causal, **options,
        )  # fmt: skip

    begin_forward = plan

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, scale_q: Tensor | None = None, scale_k: Tensor | None = None,
        scale_v: Tensor | None = None, **options: Any,
    ) -> Any:  # fmt: skip
        scales = () if scale_q is None and scale_k is None and scale_v is None else (scale_q, scale_k, scale_v)
        pages = k.unflatten(0, (-1, self._page_size)), v.unflatten(0, (-1, self._page_size))
        return self._paged.run(q, pages, *scales, **options)


def _by_query(mask: Tensor, indptr: Tensor) -> Tensor:
    """From `[blocks, R, C]` to each query's keys in turn."""
    blocks, height, width = mask.shape
    indptr = indptr.to(mask.device)
    rows, places = owners(indptr, blocks)
    queries = torch.arange(height, device=mask.device)
    order = (indptr[rows] * height + places)[:, None] + indptr.diff()[rows, None] * queries
    return mask.new_empty(blocks * height, width).index_put_((order,), mask).flatten()
