"""Argument rules for quantising and dequantising. Needs no framework."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from neve.ops.quant import formats
from neve.ops.quant.formats import CODES, FORMATS, PACKED_RUN, UNIT, Block, Encoding
from neve.runtime import rows
from neve.runtime.rules import (
    SMALLEST_NORMAL,
    Allocation,
    Array,
    Arrays,
    Plan,
    as_float,
    check_dtype,
    check_float,
    check_shape,
)

OUTPUT_CONSTANTS = "int code, SymInt block_rows, SymInt block_columns, bool swizzled, bool pow2, float given_constant"


class Request(NamedTuple):
    """How a result is to be quantised."""

    format: str
    block: Block | None
    scale_layout: str
    pow2: bool
    scale_name: str
    constant_scale: Any
    """A static scale that is not a tensor."""


def plan_output(arrays: Arrays, kernel: bool, shape: Sequence[int], dtype: str, request: Request | None) -> Plan:
    """Of the output stage: `out`, its scales and its global scale, and `OUTPUT_CONSTANTS`."""
    if request is None:
        return Plan((Allocation(shape, dtype), None, None), (0, 1, 1, False, False, 0.0))
    format, block, layout, pow2, name, constant = request
    is_nvfp4, given = format == "nvfp4", arrays.get(name)
    if given is not None or constant is not None:
        if format.startswith("mx"):
            raise ValueError(f"{name} must be None, as {format} has no static scale")
        if pow2:
            raise ValueError(f"pow2 rounds the scales that are found, so it cannot go with {name}")
    if pow2 and is_nvfp4:
        raise ValueError("pow2 cannot go with nvfp4, whose scales are FP8")
    if given is not None:
        check_dtype(given, ["float32"])
        if block is None or is_nvfp4:
            _check_scalar(given)
        elif len(given.shape) > 0:
            check_shape(given, formats.plan_scales(shape, format, block, "row").shape, "one for each block")
    outputs = (
        formats.plan_data("the result", shape, format),
        formats.plan_scales(shape, format, block, layout),
        Allocation((), "float32") if is_nvfp4 else None,
    )
    constant = 0.0 if constant is None else as_float(name, constant, low=SMALLEST_NORMAL)
    sides = formats.block_sides(shape, block, kernel)
    return Plan(outputs, (FORMATS[format].code, *sides, layout == "swizzled", pow2, constant))


def fuses(code: int, scale_dtype: str, whole: bool, static: bool, rows: int, columns: int, width: int) -> bool:
    """Whether another operator's kernel can write such a result. This agrees with rows/output.cuh."""
    if CODES[code].bits != 8 or scale_dtype != "float32":
        return False
    if whole or static:
        return whole and static
    return rows == 1 and (columns in [UNIT << i for i in range(6)] or columns >= width)


def plan_quantize(arrays: Arrays, kernel: bool, request: Request) -> Plan:
    x = arrays["x"]
    rows.check_float_rows(x, kernel)
    return plan_output(arrays, kernel, x.shape, x.dtype, request)


def check_quantized(arrays: Arrays, name: str, encoding: Encoding, kernel: bool) -> tuple[int, ...]:
    """Returns the shape that it stands for."""
    (format, block, layout, packing), code = encoding, CODES[encoding.code]
    for part in ("data", "scale"):
        if f"{name}.{part}" not in arrays:
            raise TypeError(f"{name}.{part} must be a tensor, not None")
    data, scale = arrays[f"{name}.data"], arrays[f"{name}.scale"]
    check_dtype(data, [code.dtype])
    rows.check_row_shape(data, kernel)
    if code.bits == 6 and data.shape[-1] % 6 != 0:
        raise ValueError(f"in fp6 the width of {data.name} must be a multiple of 6 bytes, not {data.shape[-1]}")
    shape = (*data.shape[:-1], data.shape[-1] * 8 // code.bits)
    rows.check_row_shape(Array(name, shape, code.dtype), kernel)

    expected = _plan_packed_scales(name, shape, format, block) if packing else formats.plan_scales(shape, *encoding[:3])
    check_dtype(scale, [expected.dtype])
    if block is None:
        _check_scalar(scale)
    else:
        check_shape(
            scale, expected.shape, f"{'packed' if packing else layout} scales for {data.name}, in blocks of {block}"
        )
    if (zeros := arrays.get(f"{name}.zeros")) is not None:
        check_dtype(zeros, ["uint8"])
        check_shape(zeros, scale.shape, f"that of {scale.name}")
    if (global_scale := arrays.get(f"{name}.global_scale")) is not None:
        _check_global_scale(global_scale, shape, block)
    return shape


def _check_global_scale(scale: Array, shape: Sequence[int], block: Block | None) -> None:
    """A batch of matrices may have one for each, or two: an expert's gate and up rows are quantised apart."""
    check_dtype(scale, ["float32"])
    if len(shape) != 3 or tuple(scale.shape) in ((), (1,)):
        _check_scalar(scale)
    elif len(scale.shape) == 1 or scale.shape[-1] == 1:
        check_shape(scale, [shape[0], 1][: len(scale.shape)], "one for each matrix")
    else:
        check_shape(scale, [shape[0], 2], "one for each half of each matrix's rows")
        if shape[1] % 2 != 0 or block is None or block[0] != 1:
            raise ValueError(
                f"{scale.name} has one for each half of the rows, which needs an even number of rows and blocks one "
                f"row high, not {shape[1]} rows in blocks of {block}"
            )


def operand_constants(shape: Sequence[int], encoding: Encoding, kernel: bool) -> tuple[Any, ...]:
    """Those of `operand_schema`."""
    sides = formats.block_sides(shape, encoding.block, kernel)
    return encoding.code, *sides, encoding.scale_layout == "swizzled", encoding.packing != 0


def operand_schema(name: str) -> str:
    return f"int {name}_code, SymInt {name}_rows, SymInt {name}_columns, bool {name}_swizzled, bool {name}_packed"


def plan_dequantize(arrays: Arrays, kernel: bool, encoding: Encoding, dtype: str) -> Plan:
    shape = check_quantized(arrays, "x", encoding, kernel)
    check_float(Array("dtype", shape, dtype), kernel)
    return Plan([Allocation(shape, dtype)], operand_constants(shape, encoding, kernel))


def plan_pack_weight(arrays: Arrays, kernel: bool, encoding: Encoding) -> Plan:
    shape, (format, block, layout, _) = check_quantized(arrays, "w", encoding, kernel), encoding
    outputs = formats.plan_data("w", shape, format), _plan_packed_scales("w", shape, format, packed_block(block))
    return Plan(outputs, (formats.block_sides(shape, block, kernel)[0], layout == "swizzled"))


def packed_block(block: Block | None) -> Block:
    return 1, (-1 if block is None else block[1])


def _plan_packed_scales(name: str, shape: Sequence[int], format: str, block: Block | None) -> Allocation:
    if len(shape) < 2 or shape[-1] % PACKED_RUN != 0:
        raise ValueError(
            f"to be packed, {name} must be [..., N, K] with K a multiple of {PACKED_RUN}, not {list(shape)}"
        )
    if format != "int4":
        return formats.plan_scales(shape, format, block, "swizzled")
    *outer, down, across = formats.plan_scales(shape, format, block, "row").shape
    return Allocation((*outer, across, down), "float32")


def _check_scalar(scale: Array) -> None:
    if tuple(scale.shape) != (1,):
        check_shape(scale, (), "one for the whole tensor")
