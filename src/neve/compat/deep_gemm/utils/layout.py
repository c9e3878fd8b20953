"""`deep_gemm.utils.layout`. neve takes scales in any layout, but callers look at the strides."""

from typing import Any

import torch
from torch import Tensor

_TMA_BYTES = 16
ALIGNMENT = 128
"""In a contiguous grouped product, each group starts at a multiple of so many rows."""


def get_mk_alignment_for_contiguous_layout() -> int:
    return ALIGNMENT


def get_tma_aligned_size(x: int, element_size: int) -> int:
    return x + -x % (_TMA_BYTES // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    *groups, rows, columns = sf.shape
    height = get_tma_aligned_size(rows, sf.itemsize)
    strides = (*[height * columns] * len(groups), 1, height)
    if sf.stride() == strides:
        return sf
    return torch.empty_strided(sf.shape, strides, dtype=sf.dtype, device=sf.device).copy_(sf)


def transform_sf_into_required_layout(sf: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """No layout is required."""
    return sf


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_col_major_tma_aligned_tensor = get_mn_major_tma_aligned_tensor
