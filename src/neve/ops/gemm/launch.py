"""Takes a product to the kernel, in a form that it reads, or to cuBLAS."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from neve.build.target import choose_target
from neve.ops.gemm import plan, rules
from neve.ops.gemm.kernels import LINEAR
from neve.ops.gemm.operand import Operand
from neve.ops.gemm.rules import PLAIN
from neve.ops.quant.formats import CODES, E2M1, E4M3, E5M2, FP6, INT4, INT8, ceil_div
from neve.runtime import tensors
from neve.runtime.launch import find_launch
from neve.runtime.operator import Function

_BLOCK = 128
_ALIGNMENT = 16
# Past this, sums of INT8 could overflow, and so are taken a block at a time.
_DEEPEST_INT8 = 2**17 - 1


def split_arguments(arguments: tuple[Any, ...]) -> tuple[Operand, Operand, Tensor | None, Tensor]:
    """The op's, as x, w, the bias and the result."""
    x, w = Operand(*arguments[:4], *arguments[10:15]), Operand(*arguments[4:8], *arguments[15:20])
    return x, w, arguments[8], arguments[9]


@functools.cache
def find_card(device: int) -> plan.Card:
    gpu = torch.cuda.get_device_properties(device)
    target = choose_target((gpu.major, gpu.minor))
    return plan.Card(gpu.multi_processor_count, target.tier == "hopper", target.arch.capability >= (8, 9))


def find_product(*arguments: Any) -> Function:
    (x, w, bias, out), batch_invariant = split_arguments(arguments), arguments[-1]
    if out.numel() == 0:
        return lambda *_: None
    card, native, dtype = find_card(out.get_device()), _is_native(x, w), _common_dtype(x, w, out)
    out_dtype, bias_dtype = tensors.dtype_name(out), None if bias is None else tensors.dtype_name(bias)
    if rules.cublas_serves(tensors.DTYPE_NAMES[dtype], out_dtype, bias_dtype, batch_invariant):
        tokens = out.shape[-2] if w.data.dim() == 3 else math.prod(out.shape[:-1])
        if w.depth % 8 != 0 or tokens >= plan.fewest_tokens_for_cublas(x.code, w.code, native, card):
            return _by_cublas
    return _Product(x, w, native, dtype, card, batch_invariant)


def _is_native(x: Operand, w: Operand) -> bool:
    """Whether the tensor cores take both sides' codes as they are."""
    is_fp8 = [side.code in (E4M3, E5M2, FP6) for side in (x, w)]
    return (all(is_fp8) or x.code == w.code == INT8) and not any(
        side.has_byte_scales or (side.scales_blocks and side.columns % _BLOCK != 0) for side in (x, w)
    )


def _common_dtype(x: Operand, w: Operand, out: Tensor) -> torch.dtype:
    """bfloat16 holds any code under an MX or NVFP4 scale exactly. Under others float16 rounds less."""
    if plain := [side.data.dtype for side in (x, w) if side.code == PLAIN]:
        return plain[0]
    rounds = any(side.scales_blocks and not side.has_byte_scales for side in (x, w))
    return torch.float16 if rounds and out.dtype == torch.float16 else torch.bfloat16


def _widening(w: Operand) -> tuple[str, int] | None:
    """The variant's name and span for weights that the kernel widens, if it does."""
    if w.code == E2M1:
        return ("nvfp4", 64) if w.columns == 16 else ("mxfp4", _BLOCK)
    if w.has_byte_scales:
        return "mxfp8", _BLOCK
    span = _BLOCK if w.columns >= w.depth else math.gcd(w.columns, _BLOCK)
    if w.code == INT4:
        return None if w.zeros is not None or span < 32 else ("int4", _BLOCK if span == _BLOCK else 32)
    return None if w.code == PLAIN or span < _BLOCK else (_code_type(w), _BLOCK)


def _code_type(side: Operand) -> str:
    return CODES[E4M3 if side.code == FP6 else side.code].dtype


def _by_cublas(*arguments: Any) -> None:
    x, w, bias, out = split_arguments(arguments)
    left, right = x.dequantized(out.dtype).data, w.dequantized(out.dtype).data.mT
    if right.dim() == 3:
        result = (
            torch.bmm(left, right, out=out) if bias is None else torch.baddbmm(bias[..., None, :], left, right, out=out)
        )
    else:
        left, flat = left.reshape(-1, left.shape[-1]), out.reshape(-1, out.shape[-1])
        result = torch.mm(left, right, out=flat) if bias is None else torch.addmm(bias, left, right, out=flat)
    _copy_back(result, out)


def _copy_back(result: Tensor, out: Tensor) -> None:
    """If `out` could not be reshaped in place."""
    if result.data_ptr() != out.data_ptr():
        out.copy_(result.view(out.shape))


def _is_aligned(rows: Tensor) -> bool:
    offsets = rows.data_ptr() | rows.shape[-1] * rows.itemsize
    if not rows.is_contiguous():
        for size, stride in zip(rows.shape[:-1], rows.stride()[:-1], strict=True):
            offsets |= stride * rows.itemsize if size > 1 else 0
    return offsets % _ALIGNMENT == 0


def _aligned(rows: Tensor) -> Tensor:
    return rows if _is_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)


class _Product:
    """The kernel's call, for operands of one signature."""

    def __init__(
        self, x: Operand, w: Operand, native: bool, dtype: torch.dtype, card: plan.Card, batch_invariant: bool
    ) -> None:
        self._native, self._dtype, self._card, self._batch_invariant = native, dtype, card, batch_invariant
        widening = _widening(w)
        self._reads_weights = native or widening is not None
        if native:
            in_blocks = x.scales_blocks or w.scales_blocks or (w.code == INT8 and w.depth > _DEEPEST_INT8)
            self._variant = plan.Variant(_code_type(x), _code_type(w), _BLOCK * in_blocks)
        else:
            name = tensors.DTYPE_NAMES[dtype]
            self._variant = plan.Variant(name, *(widening or (name, 0)))
        self._function = find_launch(LINEAR, x.data.get_device(), **self._variant._asdict()).function
        self._x_in_blocks, self._w_in_blocks = native and x.scales_blocks, self._reads_weights and w.scales_blocks
        # An upright tile takes one weight scale for each 128 features.
        self._may_be_upright = native and (not w.scales_blocks or w.rows % _BLOCK == 0 or w.rows >= w.data.shape[-2])

    def __call__(self, *arguments: Any) -> None:
        x, w, bias, out = split_arguments(arguments)
        x = x.in_8_bits() if self._native else x.widened(self._dtype)
        w = w.in_8_bits().with_scale_words() if self._reads_weights else w.widened(self._dtype)
        result = out
        if out.dim() > w.data.dim():
            # Blocks of several rows begin anew in each matrix, which then stay a batch.
            end = -2 if x.rows == 1 or x.scale.numel() == 1 else -3
            x, result = x.flattened(end), out.flatten(0, end)

        *_, matrices, tokens, features = 1, 1, *result.shape
        upright = self._may_be_upright and result.itemsize == 2 and _is_aligned(result)
        shape = plan.Shape(matrices, tokens, features, w.depth)
        tiling = plan.choose_tiling(shape, self._variant, self._card, upright, self._batch_invariant)
        partials = None
        if tiling.splits > 1 and not self._card.hopper:
            partials = out.new_empty((matrices * tiling.splits, tokens, 4 * ceil_div(features, 4)), dtype=torch.float32)
        self._function(
            _aligned(x.data), x.scale, x.global_scale, _aligned(w.data), w.scale, w.global_scale, bias,
            result, partials, x.rows, x.columns * self._x_in_blocks, w.rows, w.columns * self._w_in_blocks,
            w.swizzled, w.packed, *tiling, self._card.sm_count,
        )  # fmt: skip
        if result is not out:
            _copy_back(result, out)
