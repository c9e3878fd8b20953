"""`deep_gemm.utils.math`"""

from torch import Tensor

import neve
from neve.compat.refusals import refuse
from neve.runtime import arrays
from neve.runtime.arrays import ceil_div as ceil_div


def align(x: int, y: int) -> int:
    return arrays.round_up(x, y)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    refuse(use_packed_ue8m0=use_packed_ue8m0)
    result = neve.quantize(x, "fp8", block=(1, gran_k), pow2=use_ue8m0)
    return result.data, result.scale


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    result = neve.quantize(x, "fp8", block=(gran_k, gran_k), pow2=use_ue8m0)
    return result.data, result.scale
