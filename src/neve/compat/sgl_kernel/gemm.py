"""`sgl_kernel.gemm`"""

from collections.abc import Sequence

import torch
from torch import Tensor

import neve
from neve.compat.operands import GROUP, ROW, TILE, scaled, swizzled, weight_of
from neve.ops.extras.awq_dequantize import awq_dequantize as awq_dequantize


def fp8_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    x, w = _by_rows("mat_a", mat_a, scales_a), _by_rows("mat_b", weight_of(mat_b), scales_b)
    return neve.linear(x, w, bias=bias, out_dtype=out_dtype)


int8_scaled_mm = fp8_scaled_mm


def _by_rows(name: str, codes: Tensor, scales: Tensor) -> neve.Quantized:
    return scaled(name, codes, scales) if scales.numel() == 1 else scaled(name, codes, scales.reshape(-1, 1), ROW)


def fp8_blockwise_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    x, w = scaled("mat_a", mat_a, scales_a, GROUP), scaled("mat_b", weight_of(mat_b), scales_b.mT, TILE)
    return neve.linear(x, w, out_dtype=out_dtype)


def cutlass_scaled_fp4_mm(
    a: Tensor, b: Tensor, block_scale_a: Tensor, block_scale_b: Tensor, alpha: Tensor, out_dtype: torch.dtype,
    *, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    x, w = (
        swizzled("block_scale_a", a, block_scale_a, "nvfp4"),
        swizzled("block_scale_b", b, block_scale_b, "nvfp4", alpha),
    )
    return neve.linear(x, w, out_dtype=out_dtype, out=out)


def cublas_grouped_gemm(
    inputs: Sequence[Tensor], weights: Sequence[Tensor], outputs: Sequence[Tensor], out_dtype: torch.dtype
) -> None:
    if others := {out.dtype for out in outputs} - {out_dtype}:
        raise TypeError(f"outputs must be in out_dtype, {out_dtype}, not {others.pop()}")
    if not len(inputs) == len(weights) == len(outputs):
        counts = f"{len(inputs)}, {len(weights)} and {len(outputs)}"
        raise ValueError(f"inputs, weights and outputs must be equally long, not {counts}")
    problems = list(zip(inputs, weights, outputs, strict=True))
    # All the shapes are checked before the first launch, so that an error leaves every output as it was.
    for index, (x, w, out) in enumerate(problems):
        if x.dim() != 2 or out.dim() != 2 or (out.shape[0], *w.shape) != (x.shape[0], out.shape[1], x.shape[1]):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, w, out))
            raise ValueError(f"problem {index} must be [M, K], [N, K] and [M, N], not {shapes}")
    for x, w, out in problems:
        neve.linear(x, w, out=out)
