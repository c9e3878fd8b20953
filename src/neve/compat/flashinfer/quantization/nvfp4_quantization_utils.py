"""`flashinfer.quantization.nvfp4_quantization_utils`. neve has only the plain recipe for NVFP4."""

from typing import Any

from neve.compat.refusals import refuse
from neve.ops.quant.formats import CODES, E4M3


def nvfp4_e4m3_max(nvfp4_4over6_config: Any) -> float:
    refuse(nvfp4_4over6_config=nvfp4_4over6_config)
    return CODES[E4M3].largest
