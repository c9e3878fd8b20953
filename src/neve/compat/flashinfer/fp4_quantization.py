"""`flashinfer.fp4_quantization`"""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.build.errors import UnsupportedError
from neve.compat.operands import swizzled
from neve.compat.refusals import refuse
from neve.ops.quant.reference import swizzle


def fp4_quantize(
    input: Tensor, global_scale: Tensor | None = None, sf_vec_size: int = 16, sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True, is_sf_8x4_layout: bool = False, is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None, backend: str = "cuda", *, nvfp4_4over6: Any = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    refuse(is_sf_8x4_layout=is_sf_8x4_layout, nvfp4_4over6=nvfp4_4over6)
    format, scale = _format(sf_vec_size, sf_use_ue8m0), None if sf_use_ue8m0 else 1.0
    decoding = None if global_scale is None or sf_use_ue8m0 else global_scale.float().reshape(())
    if decoding is not None and not is_global_scale_inversed:
        decoding = decoding.reciprocal()
    result = neve.quantize(
        input.reshape(-1, input.shape[-1]), format, scale=scale if decoding is None else decoding,
        scale_layout="swizzled" if is_sf_swizzled_layout else "row",
    )  # fmt: skip
    return result.data.view(*input.shape[:-1], input.shape[-1] // 2), result.scale.view(torch.uint8)


def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: Tensor, ufp8_scale_tensor: Tensor, global_scale_tensor: Tensor | None = None, sf_vec_size: int = 16,
    ufp8_type: int = 1, is_sf_swizzled_layout: bool = True, is_sf_8x4_layout: bool = False,
) -> Tensor:  # fmt: skip
    """The result is on the CPU, as FlashInfer's is."""
    refuse(is_sf_8x4_layout=is_sf_8x4_layout)
    format, device = _format(sf_vec_size, ufp8_type == 0), e2m1_tensor.device
    scales = ufp8_scale_tensor.to(device).view(torch.uint8)
    factor = None if global_scale_tensor is None or ufp8_type == 0 else global_scale_tensor.to(device).reshape(())
    if is_sf_swizzled_layout:
        x = swizzled("ufp8_scale_tensor", e2m1_tensor, scales, format, factor)
    else:
        x = neve.Quantized(e2m1_tensor, scales.reshape(len(e2m1_tensor), -1), format=format, global_scale=factor)
    return neve.dequantize(x, dtype=torch.float32).cpu()


def block_scale_interleave(unswizzled_sf: Tensor, out: Tensor | None = None) -> Tensor:
    if unswizzled_sf.itemsize != 1:
        raise UnsupportedError(f"unswizzled_sf must hold bytes, not {unswizzled_sf.dtype}")
    scales = swizzle(unswizzled_sf).flatten()
    return scales if out is None else out.copy_(scales)


nvfp4_block_scale_interleave = block_scale_interleave


def _format(block: int, in_powers_of_two: bool) -> str:
    if block != (32 if in_powers_of_two else 16):
        raise UnsupportedError(f"sf_vec_size must be 16 with E4M3 scales and 32 with UE8M0, not {block}")
    return "mxfp4" if in_powers_of_two else "nvfp4"
