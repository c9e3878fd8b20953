"""`deep_gemm.utils`"""

from neve.compat.deep_gemm.utils.layout import (
    get_col_major_tma_aligned_tensor,
    get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_tensor,
    get_tma_aligned_size,
    transform_sf_into_required_layout,
)
from neve.compat.deep_gemm.utils.math import align, ceil_div, per_block_cast_to_fp8, per_token_cast_to_fp8
