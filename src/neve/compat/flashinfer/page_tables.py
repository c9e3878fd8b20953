"""The attention functions that take a page table, and need no plan."""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.flashinfer.attend import KvCache, attend, block_scales, screen, split_cache
from neve.compat.refusals import refuse


def attend_by_table(
    query: Tensor, kv_cache: KvCache, block_tables: Tensor, seq_lens: Tensor, q_offsets: Tensor | None,
    max_q_len: int | None, bmm1_scale: float | Tensor, bmm2_scale: float | Tensor, window_left: int, *,
    out: Tensor | None = None, out_dtype: torch.dtype | None = None, sinks: Tensor | None = None,
    kv_layout: str = "HND", kv_cache_sf: KvCache | None = None, causal: bool = True, lse: Tensor | None = None,
    return_lse: bool = False, o_scale: float | None = None, uses_shared_paged_kv_idx: bool = True,
    window_right: int | None = -1, **others: Any,
) -> Any:  # fmt: skip
    screen(others)
    refuse(
        o_scale=o_scale not in (None, 1),
        uses_shared_paged_kv_idx=not uses_shared_paged_kv_idx,
        out_dtype=isinstance(out_dtype, str),
    )
    scales: dict[str, Any] = block_scales(kv_cache_sf, kv_layout)
    scales |= {"sm_scale": 1.0, "k_scale": bmm1_scale} if isinstance(bmm1_scale, Tensor) else {"sm_scale": bmm1_scale}
    return attend(
        neve.paged_attention, query, *split_cache(kv_cache, kv_layout), block_tables,
        seq_lens.view(torch.int32) if seq_lens.dtype == torch.uint32 else seq_lens, causal=causal,
        window_left=window_left, v_scale=bmm2_scale, o_dtype=out_dtype, out=out, lse=lse, return_lse=return_lse,
        window_right=window_right, sinks=sinks, q_offsets=q_offsets, max_q_len=max_q_len, **scales,
    )  # fmt: skip
