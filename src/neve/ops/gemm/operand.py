"""A side of a product, as ops take it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.gemm.rules import PLAIN
from neve.ops.quant import reference
from neve.ops.quant.dequantize import find_dequantizer
from neve.ops.quant.formats import CODES, E4M3, FP6, INT4, Encoding
from neve.ops.quant.kernels import REPACK_FP6
from neve.ops.quant.quantized import TENSORS, Quantized
from neve.ops.quant.rules import operand_schema
from neve.runtime import tensors
from neve.runtime.launch import find_launch

_SCALES_PER_WORD = 4
_TENSORS, _CONSTANTS = 4, 5  # Of a side, among an op's arguments.


class Operand(NamedTuple):
    """As the op is given it. `rows` and `columns` are a block's."""

    data: Tensor
    scale: Any = None
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    code: int = PLAIN
    rows: int = 1
    columns: int = 1
    swizzled: bool = False
    packed: bool = False

    @property
    def depth(self) -> int:
        return self.data.shape[-1] if self.code == PLAIN else self.data.shape[-1] * 8 // CODES[self.code].bits

    @property
    def has_byte_scales(self) -> bool:
        return self.scale is not None and self.scale.itemsize == 1

    @property
    def scales_blocks(self) -> bool:
        """Whether the scales must be applied along K, and not to the finished sums."""
        return self.code != PLAIN and (self.code == INT4 or self.has_byte_scales or self.columns < self.depth)

    def values(self, dtype: torch.dtype) -> Tensor:
        """By the reference."""
        if self.code == PLAIN:
            return self.data.to(dtype).contiguous()
        return reference.dequantize(self.data, self.scale, self.zeros, self.global_scale, dtype, *self[4:]).contiguous()

    def matrix(self, index: int) -> "Operand":
        """Of a batch."""
        scale, zeros = (own if own is None or own.dim() < 3 else own[index] for own in (self.scale, self.zeros))
        global_scale = self.global_scale
        if global_scale is not None and global_scale.numel() > 1:
            global_scale = global_scale[index]
        return self._replace(data=self.data[index], scale=scale, zeros=zeros, global_scale=global_scale)

    def dequantized(self, dtype: torch.dtype) -> "Operand":
        if self.code == PLAIN:
            return self
        values = self.data.new_empty((*self.data.shape[:-1], self.depth), dtype=dtype)
        dequantize = find_dequantizer(self.data.get_device(), tensors.DTYPE_NAMES[dtype], self.code, self.packed)
        scale = self.scale.contiguous() if self.swizzled else self.scale
        dequantize(self.data, scale, self.zeros, self.global_scale, values, *self[4:])
        return Operand(values)

    def widened(self, dtype: torch.dtype) -> "Operand":
        """With only the scales that vary along K applied. The codes of the others are exact in either type."""
        if self.code == PLAIN:
            return self
        if self.scales_blocks:
            return self._replace(global_scale=None).dequantized(dtype)._replace(global_scale=self.global_scale)
        codes = self._replace(scale=None, global_scale=None).dequantized(dtype)
        return codes._replace(scale=self.scale, global_scale=self.global_scale, rows=self.rows)

    def in_8_bits(self) -> "Operand":
        """FP6 as the FP8 that it is a part of."""
        if self.code != FP6:
            return self
        codes = self.data.new_empty((*self.data.shape[:-1], self.depth))
        find_launch(REPACK_FP6, self.data.get_device()).function(self.data, codes, False)
        return self._replace(data=codes, code=E4M3)

    def with_scale_words(self) -> "Operand":
        """With scales that the kernel can copy as `[..., rows, words]`."""
        scale = self.scale
        if self.packed and self.code == INT4:
            return self._replace(scale=scale.mT)
        if not self.has_byte_scales:
            return self
        if scale.is_contiguous() and (scale.data_ptr() | scale.shape[-1]) % _SCALES_PER_WORD == 0:
            return self
        padded = F.pad(scale.view(torch.uint8), (0, -scale.shape[-1] % _SCALES_PER_WORD))
        return self._replace(scale=padded.contiguous())

    def flattened(self, end: int) -> "Operand":
        """With the dimensions up to `end` made one."""
        has_rows = self.scale is not None and self.scale.dim() > 1
        return self._replace(
            data=self.data.flatten(0, end), scale=self.scale.flatten(0, end) if has_rows else self.scale
        )


def tensor_names(*sides: str) -> tuple[str, ...]:
    return tuple(name for side in sides for name in (side, *(f"{side}.{part}" for part in TENSORS[1:])))


def schema(*sides: str) -> str:
    return ", ".join(map(operand_schema, sides))


def parts_of(*sides: Tensor | Quantized) -> tuple[list[Any], tuple[Encoding | None, ...]]:
    """The tensors that `tensor_names` names, and the sides' encodings."""
    parts: list[Any] = []
    for side in sides:
        if isinstance(side, Quantized):
            parts += side.data, side.scale, side.zeros, side.global_scale
        else:
            parts += side, None, None, None
    return parts, tuple([side.encoding if isinstance(side, Quantized) else None for side in sides])


def split_arguments(arguments: tuple[Any, ...], sides: int, other_tensors: int) -> list[Any]:
    """An op's, as its sides, its other tensors and its other constants."""
    others, constants = _TENSORS * sides, arguments[_TENSORS * sides + other_tensors :]
    operands = [
        Operand(*arguments[_TENSORS * i : _TENSORS * (i + 1)], *constants[_CONSTANTS * i : _CONSTANTS * (i + 1)])
        for i in range(sides)
    ]
    return [*operands, *arguments[others : others + other_tensors], *constants[_CONSTANTS * sides :]]


def exact_dtype(*involved: Tensor) -> torch.dtype:
    """In which a reference computes."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in involved) else torch.float32


def multiply_by_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix.T` for a reference, a row at a time, as BLAS chooses its order of summation by their number."""
    return torch.stack([matrix @ row.clone() for row in rows])


def multiply(rows: Tensor, w: Operand, index: int, bias: Tensor | None) -> Tensor:
    """By one matrix of a batch, for a reference."""
    sums = multiply_by_rows(rows, w.matrix(index).values(rows.dtype))
    return sums if bias is None else sums + (bias[index] if bias.dim() == 2 else bias)
