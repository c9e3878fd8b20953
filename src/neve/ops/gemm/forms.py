"""The forms in which two operands meet in a GEMM kernel: W8A8, W4A8, and any other pair with x in 16 bits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neve.build.arch import FIRST_WITH_FP8
from neve.build.kernel import Kernel
from neve.build.tiers import TURING_TIER
from neve.ops.quant.encoded import PLAIN, Encoded, dequantized, in_8_bits
from neve.ops.quant.formats import CODES, E2M1, E4M3, E5M2, FP6, INT4, INT8, PAIRED_BLOCK, PAIRED_SCALES
from neve.runtime.arrays import Array, round_up
from neve.runtime.exports import served_capability
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

BLOCK = 128
"""The columns of K under one scale, where the tensor cores take 8-bit codes."""
_ROW_ALIGNMENT = 16
_SCALES_PER_WORD = 4
_FP8_CODES = (E4M3, E5M2, FP6)
# Past this, sums of INT8 could overflow, and so are taken a block at a time.
_DEEPEST_INT8 = 2**17 - 1


class Variant(NamedTuple):
    x_type: str
    w_type: str
    scale_span: int

    @property
    def x_bits(self) -> int:
        return _bits(self.x_type)

    @property
    def w_bits(self) -> int:
        return _bits(self.w_type)


class Forms(NamedTuple):
    variant: Variant
    is_native: bool
    """Whether the tensor cores take x's codes as they are, and so multiply in 8 bits."""
    dtype: str
    """Otherwise, the 16-bit type in which they meet."""
    reads_weights: bool
    """Whether the kernel reads the weights' codes. Otherwise they are dequantised to scratch first."""


def _bits(type_name: str) -> int:
    return 16 if type_name.endswith("16") else 4 if type_name.endswith("4") else 8


def choose_forms(x: Encoded[Array], w: Encoded[Array], out_dtype: str, kernel: Kernel, gpu: Gpu) -> Forms:
    dtype = _common_dtype(x, w, out_dtype, gpu)
    if _is_w8a8(x, w):
        in_blocks = x.has_block_scales or w.has_block_scales or (w.code == INT8 and w.width > _DEEPEST_INT8)
        return Forms(Variant(_code_type(x), _code_type(w), BLOCK if in_blocks else 0), True, dtype, True)
    in_registers = _dequantized_in_registers(w)
    if in_registers and _is_w4a8(x, w) and has_fp8_products(kernel, w4a8 := Variant(_code_type(x), *in_registers), gpu):
        return Forms(w4a8, True, dtype, True)
    return Forms(Variant(dtype, *(in_registers or (dtype, 0))), False, dtype, in_registers is not None)


def has_fp8_products(kernel: Kernel, variant: Variant, gpu: Gpu) -> bool:
    """A module for an older GPU multiplies FP8 in 16 bits, even where the GPU itself could do better."""
    return served_capability(kernel, gpu, **variant._asdict()) >= FIRST_WITH_FP8


def meet_in_8_bits(x: Encoded[Any], w: Encoded[Any]) -> bool:
    """Whether the formats allow it. What the GPU has is left aside."""
    return _is_w8a8(x, w) or _is_w4a8(x, w)


def _is_w8a8(x: Encoded[Any], w: Encoded[Any]) -> bool:
    same_kind = (x.code in _FP8_CODES and w.code in _FP8_CODES) or x.code == w.code == INT8
    return same_kind and _has_wide_scales(x) and _has_wide_scales(w)


def _is_w4a8(x: Encoded[Any], w: Encoded[Any]) -> bool:
    is_mxfp4 = w.code == E2M1 and w.block_columns == 32
    # A single group of 32 could be in either packing, which must not change the result.
    is_int4 = w.code == INT4 and _has_wide_scales(w) and w.block_columns != PAIRED_BLOCK[1]
    return x.code == E4M3 and _has_wide_scales(x) and (is_mxfp4 or is_int4)


def _has_wide_scales(side: Encoded[Any]) -> bool:
    """Whether its scales can wait until the tensor cores have summed a block of K."""
    return not side.has_byte_scales and (side.block_columns % BLOCK == 0 or side.block_columns >= side.width)


def bring_to_forms(
    forms: Forms, x: Encoded[Array], w: Encoded[Array], steps: Steps
) -> tuple[Encoded[Array], Encoded[Array]]:
    x = in_8_bits(x, steps) if forms.is_native else _in_16_bits(x, forms.dtype, steps)
    return x, weight_in_form(forms, w, steps)


def weight_in_form(forms: Forms, w: Encoded[Array], steps: Steps) -> Encoded[Array]:
    return _with_scale_words(in_8_bits(w, steps), steps) if forms.reads_weights else _in_16_bits(w, forms.dtype, steps)


def operand_arguments(x: Encoded[Array], w: Encoded[Array], steps: Steps) -> dict[str, Any]:
    """What both launchers take, for operands in their forms. A block of 0 columns is a whole row."""
    return {
        "x": aligned(x.data, steps),
        "x_scale": x.scale,
        "x_global_scale": x.global_scale,
        "x_block_rows": x.block_rows,
        "x_block_columns": x.block_columns if x.has_block_scales else 0,
        **weight_arguments(w, steps),
        "packed": w.packing != 0,
    }


def weight_arguments(w: Encoded[Array], steps: Steps) -> dict[str, Any]:
    return {
        "w": aligned(w.data, steps),
        "w_scale": w.scale,
        "w_global_scale": w.global_scale,
        "w_block_rows": w.block_rows,
        "w_block_columns": _columns_per_scale(w) if w.has_block_scales else 0,
        "swizzled": w.swizzled,
    }


def _columns_per_scale(w: Encoded[Array]) -> int:
    """The kernel takes a pair of scales for one."""
    return 2 * w.block_columns if w.packing == PAIRED_SCALES else w.block_columns


def may_skip_swap(forms: Forms, w: Encoded[Array], out: Array) -> bool:
    """A tile that is not swapped takes one weight scale for each block of features, and writes whole vectors."""
    has_tall_blocks = w.block_rows % BLOCK == 0 or w.block_rows >= w.data.shape[-2] or not w.has_block_scales
    return forms.is_native and has_tall_blocks and out.itemsize == 2 and is_aligned(out)


def is_aligned(rows: Array) -> bool:
    return rows.shape[-1] * rows.itemsize % _ROW_ALIGNMENT == 0 and rows.rows_start_on(_ROW_ALIGNMENT)


def aligned(rows: Array, steps: Steps) -> Array:
    return rows if is_aligned(rows) else steps.copied(rows)


def _common_dtype(x: Encoded[Array], w: Encoded[Array], out_dtype: str, gpu: Gpu) -> str:
    """bfloat16 holds any code under an MX or NVFP4 scale exactly. Under others float16 rounds less."""
    if x.code == PLAIN or w.code == PLAIN:
        return (x if x.code == PLAIN else w).data.dtype
    if out_dtype == "float16" and any(side.has_block_scales and not side.has_byte_scales for side in (x, w)):
        return "float16"
    # Turing has no bfloat16. Bare codes, and NVFP4's under their scales, are exact in float16 too.
    is_exact = all(not side.has_block_scales or (side.scale and side.scale.dtype == "float8_e4m3fn") for side in (x, w))
    return "float16" if gpu.tier == TURING_TIER and is_exact else "bfloat16"


def _dequantized_in_registers(w: Encoded[Array]) -> tuple[str, int] | None:
    """The variant's weight type and scale span, if the kernel can dequantise such weights itself."""
    if w.code == PLAIN:
        return None
    if w.code == E2M1:
        return ("nvfp4", 64) if w.block_columns == 16 else ("mxfp4", BLOCK)
    if w.packing == PAIRED_SCALES:
        return "symmetric_int4", _columns_per_scale(w)
    if w.has_byte_scales:
        return "mxfp8", BLOCK
    span = BLOCK if w.block_columns >= w.width else math.gcd(w.block_columns, BLOCK)
    if w.code == INT4:
        return None if w.zeros is not None or span < 32 else ("int4", BLOCK if span == BLOCK else 32)
    return None if span < BLOCK else (_code_type(w), BLOCK)


def _code_type(side: Encoded[Array]) -> str:
    return CODES[E4M3 if side.code == FP6 else side.code].dtype


def _in_16_bits(x: Encoded[Array], dtype: str, steps: Steps) -> Encoded[Array]:
    """Only scales that vary along K are applied. The epilogue has the others, and the bare codes are exact."""
    if x.code == PLAIN:
        return x
    if x.has_block_scales:
        return dequantized(x._replace(global_scale=None), dtype, steps)._replace(global_scale=x.global_scale)
    codes = dequantized(x._replace(scale=None, global_scale=None), dtype, steps)
    return codes._replace(scale=x.scale, global_scale=x.global_scale, block_rows=x.block_rows)


def _with_scale_words(w: Encoded[Array], steps: Steps) -> Encoded[Array]:
    """The kernel copies scales as `[..., rows, words]`."""
    scale = w.scale
    assert scale is not None
    if w.packing and w.code == INT4:
        return w._replace(scale=steps.transposed(scale))
    if not w.has_byte_scales or (scale.is_contiguous() and (scale.address | scale.shape[-1]) % _SCALES_PER_WORD == 0):
        return w
    padded = steps.empty((*scale.shape[:-1], round_up(scale.shape[-1], _SCALES_PER_WORD)), "uint8")
    steps.run(_pad_scales, scale, padded)
    return w._replace(scale=padded)


def _pad_scales(scale: Tensor, out: Tensor) -> None:
    out.zero_()[..., : scale.shape[-1]].copy_(scale.view(torch.uint8))
