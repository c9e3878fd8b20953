"""The forms in which two operands meet in a kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from neve.build.kernel import Kernel
from neve.ops.gemm import plan
from neve.ops.gemm.operand import Operand
from neve.ops.gemm.rules import PLAIN
from neve.ops.quant.formats import CODES, E2M1, E4M3, E5M2, FP6, INT4, INT8
from neve.runtime import tensors
from neve.runtime.launch import find_card, find_launch
from neve.runtime.operator import Function

BLOCK = 128
_ALIGNMENT = 16
# Past this, sums of INT8 could overflow, and so are taken a block at a time.
_DEEPEST_INT8 = 2**17 - 1


class Forms:
    """For operands of one signature."""

    def __init__(self, x: Operand, w: Operand, out_dtype: torch.dtype) -> None:
        self._device, self.native, self.dtype = x.data.get_device(), is_native(x, w), _common_dtype(x, w, out_dtype)
        self.card, widening = find_card(self._device), _widening(w)
        self._reads_weights = self.native or widening is not None
        self._x_in_blocks, self._w_in_blocks = self.native and x.scales_blocks, self._reads_weights and w.scales_blocks
        if self.native:
            in_blocks = x.scales_blocks or w.scales_blocks or (w.code == INT8 and w.depth > _DEEPEST_INT8)
            self.variant = plan.Variant(_code_type(x), _code_type(w), BLOCK * in_blocks)
        else:
            name = tensors.DTYPE_NAMES[self.dtype]
            self.variant = plan.Variant(name, *(widening or (name, 0)))

    def load(self, kernel: Kernel) -> Function:
        return find_launch(kernel, self._device, **self.variant._asdict()).function

    def bring(self, x: Operand, w: Operand) -> tuple[Operand, Operand]:
        """Into the forms of the variant."""
        x = x.in_8_bits() if self.native else x.widened(self.dtype)
        return x, w.in_8_bits().with_scale_words() if self._reads_weights else w.widened(self.dtype)

    def arguments(self, x: Operand, w: Operand) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """A kernel's first tensors and first constants, for what `bring` returned."""
        return (
            (_aligned(x.data), x.scale, x.global_scale, _aligned(w.data), w.scale, w.global_scale),
            (x.rows, x.columns * self._x_in_blocks, w.rows, w.columns * self._w_in_blocks, w.swizzled, w.packed),
        )


def is_native(x: Operand, w: Operand) -> bool:
    """Whether the tensor cores take both sides' codes as they are."""
    is_fp8 = [side.code in (E4M3, E5M2, FP6) for side in (x, w)]
    return (all(is_fp8) or x.code == w.code == INT8) and not any(
        side.has_byte_scales or (side.scales_blocks and side.columns % BLOCK != 0) for side in (x, w)
    )


def _common_dtype(x: Operand, w: Operand, out_dtype: torch.dtype) -> torch.dtype:
    """bfloat16 holds any code under an MX or NVFP4 scale exactly. Under others float16 rounds less."""
    if plain := [side.data.dtype for side in (x, w) if side.code == PLAIN]:
        return plain[0]
    rounds = any(side.scales_blocks and not side.has_byte_scales for side in (x, w))
    return torch.float16 if rounds and out_dtype == torch.float16 else torch.bfloat16


def _widening(w: Operand) -> tuple[str, int] | None:
    """The variant's name and span for weights that the kernel widens, if it does."""
    if w.code == E2M1:
        return ("nvfp4", 64) if w.columns == 16 else ("mxfp4", BLOCK)
    if w.has_byte_scales:
        return "mxfp8", BLOCK
    span = BLOCK if w.columns >= w.depth else math.gcd(w.columns, BLOCK)
    if w.code == INT4:
        return None if w.zeros is not None or span < 32 else ("int4", BLOCK if span == BLOCK else 32)
    return None if w.code == PLAIN or span < BLOCK else (_code_type(w), BLOCK)


def _code_type(side: Operand) -> str:
    return CODES[E4M3 if side.code == FP6 else side.code].dtype


def is_aligned(rows: Tensor) -> bool:
    offsets = rows.data_ptr() | rows.shape[-1] * rows.itemsize
    if not rows.is_contiguous():
        for size, stride in zip(rows.shape[:-1], rows.stride()[:-1], strict=True):
            offsets |= stride * rows.itemsize if size > 1 else 0
    return offsets % _ALIGNMENT == 0


def _aligned(rows: Tensor) -> Tensor:
    return rows if is_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)
