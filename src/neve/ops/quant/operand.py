"""A tensor that may be quantised, as a part of an operator's record."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

from torch import Tensor

from neve.ops.quant import formats
from neve.ops.quant.formats import CODES, FORMATS, PACKED_RUN, PAIRED_SCALES, Block
from neve.ops.quant.quantized import Quantized
from neve.runtime.arrays import Allocation, Array, ceil_div
from neve.runtime.checks import check_dtype, check_shape
from neve.runtime.records import A, Rows, Strided
from neve.runtime.row_checks import check_row_shape


class Operand(NamedTuple, Generic[A]):
    """The fields of a `Quantized`. A plain tensor has only `data`."""

    data: Rows[A]
    scale: Strided[A] | None = None
    zeros: Rows[A] | None = None
    global_scale: Strided[A] | None = None
    format: str | None = None
    block_rows: int | None = None
    block_columns: int | None = None
    scale_layout: str = "row"
    packing: int = 0

    @property
    def block(self) -> Block | None:
        return None if self.block_rows is None or self.block_columns is None else (self.block_rows, self.block_columns)


def operand_of(x: Tensor | Quantized) -> Operand[Tensor]:
    if not isinstance(x, Quantized):
        return Operand(x)
    rows, columns = x.block or (None, None)
    return Operand(x.data, x.scale, x.zeros, x.global_scale, x.format, rows, columns, x.scale_layout, x.packing)


def shape_of(x: Operand[Any]) -> tuple[int, ...]:
    """The shape of the tensor that it stands for."""
    shape = tuple(x.data.shape)
    return shape if x.format is None else (*shape[:-1], shape[-1] * 8 // CODES[FORMATS[x.format].code].bits)


def check_quantized(x: Operand[Array], name: str, on_gpu: bool) -> tuple[int, ...]:
    """Returns the shape that it stands for."""
    assert x.format is not None
    if x.scale is None:
        raise TypeError(f"{name}.scale must be a tensor, not None")
    code, block, data = CODES[FORMATS[x.format].code], x.block, x.data
    if data.dtype != code.dtype:
        raise TypeError(f"{name}.data must be {code.dtype}, not {data.dtype}")
    shape = shape_of(x) if data.shape else ()
    if code.bits == 6 and shape and data.shape[-1] % 6 != 0:
        raise ValueError(f"in fp6 the width of {name}.data must be a multiple of 6 bytes, not {data.shape[-1]}")
    check_row_shape(f"{name}.data", shape, on_gpu)
    formats.block_sides(shape, block, on_gpu)

    if x.packing:
        expected = packed_scale_layout(name, shape, x.format, block, x.packing)
    else:
        expected = formats.scale_layout_of(shape, x.format, block, x.scale_layout)
    check_dtype(x.scale, [expected.dtype])
    if block is None:
        check_scalar(x.scale)
    elif x.scale.shape != expected.shape:
        layout = "packed" if x.packing else x.scale_layout
        check_shape(x.scale, expected.shape, f"{layout} scales for {name}.data, in blocks of {block}")
    if x.zeros is not None:
        check_dtype(x.zeros, ["uint8"])
        check_shape(x.zeros, x.scale.shape, f"that of {x.scale.name}")
    if x.global_scale is not None:
        _check_global_scale(x.global_scale, shape, block)
    return shape


def packed_scale_layout(name: str, shape: Sequence[int], format: str, block: Block | None, packing: int) -> Allocation:
    if len(shape) < 2 or shape[-1] % PACKED_RUN != 0:
        raise ValueError(
            f"to be packed, {name} must be [..., N, K] with K a multiple of {PACKED_RUN}, not {list(shape)}"
        )
    if format != "int4":
        return formats.scale_layout_of(shape, format, block, "swizzled")
    *outer, down, across = formats.scale_layout_of(shape, format, block, "row").shape
    return Allocation((*outer, ceil_div(across, 2) if packing == PAIRED_SCALES else across, down), "float32")


def check_scalar(scale: Array) -> None:
    if scale.shape != (1,):
        check_shape(scale, (), "one for the whole tensor")


def _check_global_scale(scale: Array, shape: Sequence[int], block: Block | None) -> None:
    """A batch of matrices may have one for each, or two: an expert's gate and up rows are quantised apart."""
    check_dtype(scale, ["float32"])
    if len(shape) != 3 or scale.shape in ((), (1,)):
        check_scalar(scale)
    elif len(scale.shape) == 1 or scale.shape[-1] == 1:
        check_shape(scale, [shape[0], 1][: len(scale.shape)], "one for each matrix")
    else:
        check_shape(scale, [shape[0], 2], "one for each half of each matrix's rows")
        if shape[1] % 2 != 0 or block is None or block[0] != 1:
            raise ValueError(
                f"{scale.name} has one for each half of the rows, which needs an even number of rows and blocks one "
                f"row high, not {shape[1]} rows in blocks of {block}"
            )
