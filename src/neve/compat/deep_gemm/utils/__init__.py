"""`deep_gemm.utils`"""

from torch import Tensor

import neve
from neve.compat.deep_gemm.utils.layout import (
    get_col_major_tma_aligned_tensor,
    get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_tensor,
    get_tma_aligned_size,
)
from neve.compat.operands import GROUP, TILE
from neve.runtime.arrays import ceil_div


def per_token_cast_to_fp8(x: Tensor, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    result = neve.quantize(x, "fp8", block=GROUP, pow2=use_ue8m0)
    return result.data, result.scale


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    result = neve.quantize(x, "fp8", block=TILE, pow2=use_ue8m0)
    return result.data, result.scale
