"""Argument rules for quantising and dequantising. Needs no framework."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from neve.ops.quant import formats
from neve.ops.quant.formats import CODES, FORMATS, UNIT, Block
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


def plan_dequantize(arrays: Arrays, kernel: bool, format: str, block: Block | None, layout: str, dtype: str) -> Plan:
    data, scale, code = arrays["x.data"], arrays["x.scale"], FORMATS[format].code
    check_dtype(data, [CODES[code].dtype])
    rows.check_row_shape(data, kernel)
    if CODES[code].bits == 6 and data.shape[-1] % 6 != 0:
        raise ValueError(f"in fp6 the width of x.data must be a multiple of 6 bytes, not {data.shape[-1]}")
    shape = (*data.shape[:-1], data.shape[-1] * 8 // CODES[code].bits)
    result = Array("dtype", shape, dtype)
    check_float(result, kernel)
    if kernel:
        rows.check_row_shape(result._replace(name="x"), kernel)

    expected = formats.plan_scales(shape, format, block, layout)
    check_dtype(scale, [expected.dtype])
    if block is None:
        _check_scalar(scale)
    else:
        check_shape(scale, expected.shape, f"{layout} scales for x.data, in blocks of {block}")
    if "x.global_scale" in arrays:
        check_dtype(arrays["x.global_scale"], ["float32"])
        _check_scalar(arrays["x.global_scale"])
    return Plan([Allocation(shape, dtype)], (code, *formats.block_sides(shape, block, kernel), layout == "swizzled"))


def _check_scalar(scale: Array) -> None:
    if tuple(scale.shape) != (1,):
        check_shape(scale, (), "one for the whole tensor")
