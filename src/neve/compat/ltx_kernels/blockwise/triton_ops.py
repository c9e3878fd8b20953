"""`ltx_kernels.blockwise.triton_ops`: the producers of FP8 `[B, S, h]` with column-major scales `[B * S, h / 128]`."""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.operands import GROUP, scaled
from neve.compat.refusals import refuse
from neve.ops.extras.gate_heads import gate_heads
from neve.ops.quant.formats import scale_layout_of

Pair = tuple[Tensor, Tensor]


def _into_fp8(x: Tensor) -> dict[str, Any]:
    shape, _, strides = scale_layout_of(x.shape, "fp8", GROUP, "column")
    scales = torch.empty_strided(shape, strides or (1,), dtype=torch.float32, device=x.device)
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return {"quant": "fp8", "quant_block": GROUP, "out": scaled("out", codes, scales, GROUP)}


def _pair(result: Any) -> Pair:
    *rows, groups = result.scale.shape
    height = torch.Size(rows).numel()
    return result.data, result.scale.as_strided((height, groups), (1, result.scale.stride(-1)))


def blockwise_quantize_triton(x: Tensor) -> Pair:
    return _pair(neve.quantize(x, "fp8", block=GROUP, scale_layout="column"))


def blockwise_quantize_gelu_triton(x: Tensor) -> Pair:
    return _pair(neve.activation(x, "gelu_sigmoid", **_into_fp8(x)))


def blockwise_quantize_adanorm_triton(
    x: Tensor, w: Tensor | None, norm_scale: Tensor, norm_shift: Tensor, out_dtype: torch.dtype = torch.float8_e4m3fn,
    hd_scale: float = 1.0,
) -> Pair:  # fmt: skip
    refuse(w=w, out_dtype=out_dtype != torch.float8_e4m3fn, hd_scale=hd_scale != 1)
    return _pair(neve.rms_norm(x, eps=1e-5, scale=norm_scale, shift=norm_shift, **_into_fp8(x)))


def blockwise_quantize_rms_fma_triton(x: Tensor, y: Tensor, z: Tensor) -> Pair:
    return _pair(neve.add_rms_norm_(y, x, gate=z, eps=0.0, **_into_fp8(x)))


def rms_fma_triton(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return neve.add_rms_norm_(y, x, gate=z, eps=0.0)


def gated_attention_triton(x: Tensor, gate_logits: Tensor, quantize: bool = True) -> tuple[Any, Tensor | None]:
    return _pair(gate_heads(x, gate_logits, **_into_fp8(x))) if quantize else (gate_heads(x, gate_logits), None)


def blockwise_dequantize_triton(x: Tensor, scales: Tensor) -> Tensor:
    return neve.dequantize(scaled("x", x.reshape(-1, x.shape[-1]), scales, GROUP)).view(x.shape)
