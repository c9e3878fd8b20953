"""sgl-kernel's quantisers."""

import torch
import torch.nn.functional as F
from torch import Tensor

import neve
from neve.compat.flashinfer.fp4_quantization import fp4_quantize
from neve.compat.operands import ROW, format_of
from neve.compat.refusals import refuse
from neve.runtime.checks import SMALLEST_NORMAL

_E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_E4M3).max
# Up to here `eps` only guards against a division by 0, which neve's kernel does too.
_USUAL_EPS = 1e-10


def sgl_per_token_group_quant_8bit(
    input: Tensor, output_q: Tensor, output_s: Tensor, group_size: int, eps: float, fp8_min: float, fp8_max: float,
    scale_ue8m0: bool = False, fuse_silu_and_mul: bool = False, masked_m: Tensor | None = None,
    enable_v2: bool | None = None,
) -> None:  # fmt: skip
    refuse(masked_m=masked_m)
    format_of("output_q", output_q)
    if group_size < 1 or output_q.shape[-1] % group_size != 0:
        raise ValueError(f"group_size must divide the width of output_q, {output_q.shape[-1]}, not {group_size}")
    shape, packs = (*output_q.shape[:-1], output_q.shape[-1] // group_size), output_s.dtype == torch.int32
    if packs and not scale_ue8m0:
        raise TypeError("output_s must be float32 without scale_ue8m0")
    scales = input.new_empty(shape, dtype=torch.float32) if packs else output_s.view(shape)
    if fuse_silu_and_mul:
        input = neve.activation(input, "silu", gated=True)

    if (output_q.dtype, fp8_min, fp8_max) == (_E4M3, -_LARGEST, _LARGEST) and eps <= _USUAL_EPS:
        out = neve.Quantized(output_q, scales, format="fp8", block=(1, group_size))
        neve.quantize(input, "fp8", block=out.block, pow2=scale_ue8m0, out=out)
    else:
        # The kernel rounds to nearest within the format's own range, and sgl-kernel's INT8 is cut toward 0.
        groups = input.view(*shape, group_size).float()
        found = (groups.abs().amax(-1).clamp(min=eps) / groups.new_full((), fp8_max)).clamp(min=SMALLEST_NORMAL)
        scales.copy_(found.log2().ceil().exp2() if scale_ue8m0 else found)
        output_q.copy_((groups / scales[..., None]).clamp(fp8_min, fp8_max).flatten(-2))
    if packs:
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
        output_s.copy_(F.pad(exponents, (0, -shape[-1] % 4)).view(torch.int32))


sgl_per_token_group_quant_fp8 = sgl_per_token_group_quant_8bit


def sgl_per_token_group_quant_int8(
    input: Tensor, output_q: Tensor, output_s: Tensor, group_size: int, eps: float, int8_min: float, int8_max: float
) -> None:
    sgl_per_token_group_quant_8bit(input, output_q, output_s, group_size, eps, int8_min, int8_max)


def sgl_per_token_quant_fp8(input: Tensor, output_q: Tensor, output_s: Tensor) -> None:
    out = neve.Quantized(output_q, output_s.view(*input.shape[:-1], 1), format="fp8", block=ROW)
    neve.quantize(input, "fp8", block=ROW, out=out)


def sgl_per_tensor_quant_fp8(input: Tensor, output_q: Tensor, output_s: Tensor, is_static: bool) -> None:
    scale = output_s.view(())
    if not is_static and input.numel() > 0:
        largest = torch.linalg.vector_norm(input, torch.inf).float()
        scale.clamp_(min=largest / largest.new_full((), _LARGEST)).clamp_(min=SMALLEST_NORMAL)
    neve.quantize(input, "fp8", scale=scale, out=neve.Quantized(output_q, torch.empty_like(scale), format="fp8"))


def scaled_fp4_quant(input: Tensor, input_global_scale: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = fp4_quantize(input.reshape(-1, input.shape[-1]), input_global_scale)
    return codes, scales.view(_E4M3)
