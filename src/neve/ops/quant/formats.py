"""The formats of quantised tensors, and the shapes of their scales. Needs no framework."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from neve.build.errors import UnsupportedError
from neve.runtime.arrays import Allocation, ceil_div, round_up
from neve.runtime.checks import as_choice

Block = tuple[int, int]
_INTEGERS = (int, numbers.Integral)


class Code(NamedTuple):
    bits: int
    dtype: str
    largest: float


# In the order of `Code` in rows/codes.cuh, which a test compares.
E4M3, E5M2, INT8, FP6, E2M1, INT4 = range(6)
CODES = (
    Code(8, "float8_e4m3fn", 448.0),
    Code(8, "float8_e5m2", 57344.0),
    Code(8, "int8", 127.0),
    Code(6, "uint8", 0.1171875),
    Code(4, "uint8", 6.0),
    Code(4, "uint8", 7.0),
)


class Format(NamedTuple):
    code: int
    scale_dtype: str = "float32"
    block: Block | None = None
    """The only one that it has, if any."""


FORMATS = {
    "fp8": Format(E4M3),
    "fp8_e5m2": Format(E5M2),
    "int8": Format(INT8),
    "int4": Format(INT4),
    "fp6": Format(FP6),
    "nvfp4": Format(E2M1, "float8_e4m3fn", (1, 16)),
    "mxfp4": Format(E2M1, "float8_e8m0fnu", (1, 32)),
    "mxfp8": Format(E4M3, "float8_e8m0fnu", (1, 32)),
}
SCALE_LAYOUTS = ("row", "column", "swizzled")
SWIZZLE_TILE = (128, 4)
UNIT = 16
"""A kernel's thread quantises so many adjacent columns with one scale."""
PACKINGS = (1, 2)
"""The versions of the order that `pack_weight` writes."""
PAIRED_SCALES = 2
"""The version for INT4 whose scales are bfloat16, two in a word."""
PAIRED_BLOCK = (1, 32)
PACKED_RUN = 32
"""Packing moves codes within runs of so many columns."""
MIDDLE_ZERO = 8
"""INT4's zero point, where it has no others."""


class Encoding(NamedTuple):
    """A quantised tensor, apart from its tensors."""

    format: str
    block: Block | None
    scale_layout: str
    packing: int

    @property
    def code(self) -> int:
        return FORMATS[self.format].code


def as_block(name: str, block: Any, format: str) -> Block | None:
    """None stands for the format's own block, and without one for the whole tensor."""
    native = FORMATS[format].block
    if block is None:
        return native
    if not isinstance(block, (tuple, list)) or len(block) != 2 or not all(isinstance(x, _INTEGERS) for x in block):
        raise TypeError(f"{name} must be two integers, (rows, columns), not {block!r}")
    rows, columns = operator.index(block[0]), operator.index(block[1])
    if any(side < 1 and side != -1 for side in (rows, columns)):
        raise ValueError(f"each side of {name} must be at least 1, or -1 for all, not {block}")
    if native is not None and (rows, columns) != native:
        raise ValueError(f"{name} must be {native} in {format}, not {block}")
    return rows, columns


def as_scale_layout(layout: Any, format: str) -> str:
    if as_choice("scale_layout", layout, SCALE_LAYOUTS) == "swizzled" and FORMATS[format].block is None:
        raise ValueError(f"scale_layout 'swizzled' is for nvfp4, mxfp4 and mxfp8, not {format}")
    return str(layout)


def check_packing(packing: Any, format: str, block: Block | None, layout: str) -> None:
    if type(packing) is not int or packing not in (0, *PACKINGS):
        raise ValueError(f"packing must be 0, 1 or 2, not {packing!r}; a later release of neve may have others")
    if packing == PAIRED_SCALES and (format, block) != ("int4", PAIRED_BLOCK):
        raise ValueError(f"packing {packing} is for int4 in blocks of {PAIRED_BLOCK}, not {format} in {block}")
    if packing and CODES[FORMATS[format].code].bits != 4:
        raise ValueError(f"packing must be 0 in {format}, as only 4-bit formats are packed")
    if packing and format == "int4" and (block is None or block[0] != 1):
        raise ValueError(f"block must be one row high in packed int4, not {block}")
    if packing and layout != (native := "row" if format == "int4" else "swizzled"):
        raise ValueError(f"scale_layout must be {native!r} in packed {format}, not {layout!r}")


def block_sides(shape: Sequence[int], block: Block | None, on_gpu: bool) -> Block:
    """A block's rows and columns as numbers, of which a kernel is told."""
    rows, columns = block or (-1, -1)
    if on_gpu and columns != -1 and columns % UNIT != 0 and columns < shape[-1]:
        raise UnsupportedError(f"a block is {columns} wide; on a GPU it must be a multiple of {UNIT} or the whole row")
    height = max(shape[-2], 1) if len(shape) > 1 else 1
    # A small side stands as it is, so that compiled code does not depend on how it compares with the shape.
    return (height if not 0 < rows < 2**30 else rows), (shape[-1] if not 0 < columns < 2**30 else columns)


def data_layout(name: str, shape: Sequence[int], format: str) -> Allocation:
    code = CODES[FORMATS[format].code]
    multiple = {8: 1, 6: 8, 4: 2}[code.bits]
    if shape[-1] % multiple != 0:
        raise ValueError(f"in {format} the width of {name} must be a multiple of {multiple}, not {shape[-1]}")
    return Allocation((*shape[:-1], shape[-1] * code.bits // 8), code.dtype)


def scale_layout_of(shape: Sequence[int], format: str, block: Block | None, layout: str) -> Allocation:
    dtype = FORMATS[format].scale_dtype
    if block is None:
        return Allocation((), dtype)
    rows, columns = block_sides(shape, block, False)
    across = 1 if block[1] == -1 else ceil_div(shape[-1], columns)
    if len(shape) == 1:
        if layout == "swizzled":
            raise ValueError("scale_layout 'swizzled' needs a tensor of at least two dimensions")
        return Allocation((across,), dtype)
    outer, down = shape[:-2], ceil_div(shape[-2], rows)
    if layout == "swizzled":
        tall, wide = SWIZZLE_TILE
        return Allocation((*outer, round_up(down, tall), round_up(across, wide)), dtype)
    if layout == "row":
        return Allocation((*outer, down, across), dtype)
    # A column runs through all the matrices, and is padded to a multiple of 4 for TMA.
    sizes = (*outer, down)
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return Allocation((*sizes, across), dtype, (*strides, round_up(math.prod(sizes), 4)))
