"""A side of a product, and the forms that it can be brought into on a GPU."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.gemm.rules import PLAIN
from neve.ops.quant.dequantize import find_dequantizer
from neve.ops.quant.formats import CODES, E4M3, FP6, INT4
from neve.ops.quant.kernels import REPACK_FP6
from neve.runtime import tensors
from neve.runtime.launch import find_launch

_SCALES_PER_WORD = 4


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

    def dequantized(self, dtype: torch.dtype) -> "Operand":
        if self.code == PLAIN:
            return self
        values = self.data.new_empty((*self.data.shape[:-1], self.depth), dtype=dtype)
        dequantize = find_dequantizer(self.data.get_device(), tensors.DTYPE_NAMES[dtype], self.code, self.packed)
        dequantize(*self[:4], values, *self[4:])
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
