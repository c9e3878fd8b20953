"""An operand in the kernels' terms, and the steps that turn it into another form."""

from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.quant import formats, reference
from neve.ops.quant.formats import CODES, E4M3, FORMATS, FP6, INT4
from neve.ops.quant.kernels import DEQUANTIZE, REPACK_FP6
from neve.ops.quant.operand import Operand, shape_of
from neve.runtime.arrays import Array
from neve.runtime.records import A
from neve.runtime.steps import Steps

PLAIN = -1
"""The code of an operand that is not quantised."""


class Encoded(NamedTuple, Generic[A]):
    data: A
    scale: A | None = None
    zeros: A | None = None
    global_scale: A | None = None
    code: int = PLAIN
    block_rows: int = 1
    block_columns: int = 1
    swizzled: bool = False
    packing: int = 0

    @property
    def width(self) -> int:
        """The width in elements, which for a GEMM's operand is K."""
        data: Any = self.data
        return int(data.shape[-1] if self.code == PLAIN else data.shape[-1] * 8 // CODES[self.code].bits)

    @property
    def has_byte_scales(self) -> bool:
        scale: Any = self.scale
        return scale is not None and scale.itemsize == 1

    @property
    def has_block_scales(self) -> bool:
        """Whether a GEMM must apply the scales along K, and cannot leave them to its epilogue."""
        return self.code != PLAIN and (self.code == INT4 or self.has_byte_scales or self.block_columns < self.width)


def encoded(x: Operand[A]) -> Encoded[A]:
    if x.format is None:
        return Encoded(x.data)
    rows, columns = formats.block_sides(shape_of(x), x.block, False)
    code, swizzled = FORMATS[x.format].code, x.scale_layout == "swizzled"
    return Encoded(x.data, x.scale, x.zeros, x.global_scale, code, rows, columns, swizzled, x.packing)


def values_of(x: Encoded[Tensor], dtype: torch.dtype) -> Tensor:
    """What it stands for, by the reference."""
    if x.scale is None:
        return x.data.to(dtype).contiguous()
    return reference.dequantize(
        x.data, x.scale, x.zeros, x.global_scale, dtype, x.code, x.block_rows, x.block_columns, x.swizzled, x.packing
    ).contiguous()


def dequantize_into(out: Array, x: Encoded[Array], steps: Steps) -> None:
    scale = x.scale
    if scale is not None and x.swizzled:
        scale = steps.contiguous(scale)
    elif scale is not None and x.packing and x.code == INT4:
        scale = steps.transposed(scale)
    steps.launch(
        DEQUANTIZE, {"dtype": out.dtype}, data=x.data, scale=scale, zeros=x.zeros, global_scale=x.global_scale,
        out=out, code=x.code, block_rows=x.block_rows, block_columns=x.block_columns, swizzled=x.swizzled,
        packing=x.packing,
    )  # fmt: skip


def dequantized(x: Encoded[Array], dtype: str, steps: Steps) -> Encoded[Array]:
    if x.code == PLAIN:
        return x
    dequantize_into(values := steps.empty((*x.data.shape[:-1], x.width), dtype), x, steps)
    return Encoded(values)


def in_8_bits(x: Encoded[Array], steps: Steps) -> Encoded[Array]:
    """FP6 as the FP8 that it is a part of, and any other as it is."""
    if x.code != FP6:
        return x
    codes = steps.empty((*x.data.shape[:-1], x.width), "uint8")
    steps.launch(REPACK_FP6, {}, x=x.data, out=codes, packs=False)
    return x._replace(data=codes, code=E4M3)
