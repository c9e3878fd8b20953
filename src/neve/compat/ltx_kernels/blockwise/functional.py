"""`ltx_kernels.blockwise.functional`"""

import torch
from torch import Tensor

import neve
from neve.compat.ltx_kernels.blockwise.triton_ops import (  # noqa: F401 (callers import them from here)
    Pair,
    blockwise_dequantize_triton,
    blockwise_quantize_adanorm_triton,
    blockwise_quantize_rms_fma_triton,
    blockwise_quantize_triton,
    gated_attention_triton,
)
from neve.ops.extras.fp6 import pack_fp6, unpack_fp6


def rms_norm_rope(
    x: Tensor, cos_freqs: Tensor, sin_freqs: Tensor, weights: Tensor | None = None, out_fp8: bool = False
) -> Tensor:
    return _norm_rope(x, weights, cos_freqs, sin_freqs, out_fp8, eps=0.0, interleaved=True)


def rms_norm_split_rope(
    x: Tensor, cos_freqs: Tensor, sin_freqs: Tensor, weights: Tensor | None = None, out_fp8: bool = False
) -> Tensor:
    cos, sin = cos_freqs.transpose(1, 2), sin_freqs.transpose(1, 2)
    return _norm_rope(x, weights, cos, sin, out_fp8, eps=1e-6, interleaved=False)


def rms_norm_rope_cuda(x: Tensor, weights: Tensor | None, cos: Tensor, sin: Tensor, out_16bit: bool) -> Tensor:
    return rms_norm_rope(x, cos, sin, weights, not out_16bit)


def rms_norm_split_rope_cuda(x: Tensor, sin: Tensor, cos: Tensor, weights: Tensor | None, out_fp8: bool) -> Tensor:
    return rms_norm_split_rope(x, cos, sin, weights, out_fp8)


def _norm_rope(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, in_fp8: bool, eps: float, interleaved: bool
) -> Tensor:
    if in_fp8:
        return neve.rms_norm_rope(
            x, weight, cos, sin, eps=eps, interleaved=interleaved, quant="fp8", quant_scale=1.0
        ).data
    return neve.rms_norm_rope(x, weight, cos, sin, eps=eps, interleaved=interleaved)


def fp6_pack(x: Tensor) -> Tensor:
    return pack_fp6(x)


def fp6_unpack(x: Tensor, original_n: int) -> Tensor:
    if 3 * original_n != 4 * x.shape[-1]:
        raise ValueError(f"rows of {x.shape[-1]} bytes hold {x.shape[-1] * 4 // 3} codes, not original_n, {original_n}")
    return unpack_fp6(x)


fp6_pack_tensor, fp6_unpack_tensor = fp6_pack, fp6_unpack


def fp8_blockwise_quantize_weights_torch(x: Tensor, block_size: int = 128) -> Pair:
    result = neve.quantize(x.detach(), "fp8", block=(block_size, block_size))
    return result.data, result.scale


def fp6_blockwise_quantize_weights_torch(x: Tensor, block_size: int = 128) -> Pair:
    """The codes are FP8, and still to be packed."""
    result = neve.quantize(x.detach(), "fp6", block=(block_size, block_size))
    return unpack_fp6(result.data).view(torch.float8_e4m3fn), result.scale


def blockwise_dequantize(x: Pair) -> Tensor:
    return blockwise_dequantize_triton(*x)
