"""Checks on the operands of a GEMM."""

import math
from collections.abc import Sequence

from neve.build.errors import UnsupportedError
from neve.build.own import HALF
from neve.ops.quant.formats import CODES, FORMATS
from neve.ops.quant.operand import Operand, check_quantized
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import FLOATS, check_float, check_served_count, check_served_dtype, check_shape
from neve.runtime.row_checks import check_row_shape

MOST_ROWS = 2**30


def operand_names(*operands: str) -> dict[str, str]:
    """A plain tensor is an operand's `data`, but its caller knows it by the operand's name."""
    return {f"{name}.data": name for name in operands}


def check_operands(operands: Sequence[Operand[Array]], on_gpu: bool) -> tuple[list[Array], str | None]:
    """Returns what they stand for, and the dtype of those that are not quantised. The first is the activations."""
    described, plain = [], None
    for operand in operands:
        data = operand.data
        if operand.format is not None:
            described.append(Array(data.name, check_quantized(operand, data.name, on_gpu), data.dtype, ()))
            continue
        if data.dtype not in FLOATS:
            raise TypeError(
                f"{data.name} must be {' or '.join(FLOATS)}, or a Quantized with its scales, not {data.dtype}"
            )
        check_row_shape(data.name, data.shape, on_gpu)
        if on_gpu:
            check_served_dtype(data, HALF)
        if data.dtype != (plain := plain or data).dtype:
            raise TypeError(f"{data.name} must be {plain.dtype}, like {plain.name}, not {data.dtype}")
        described.append(data)
    if (scale := operands[0].global_scale) is not None and scale.size != 1:
        raise ValueError(f"{scale.name} must be one number, but its shape is {list(scale.shape)}")
    return described, plain and plain.dtype


def check_weight(w: Array, format: str | None, bias: Array | None, on_gpu: bool, any_depth: bool = False) -> None:
    """Checks a weight's size and alignment, and its bias's shape."""
    *matrices, features, depth = w.shape
    if bias is not None:
        check_float(bias, on_gpu)
        check_shape(bias, [*matrices, features] if bias.ndim > 1 else [features], f"one for each row of {w.name}")
    if not on_gpu:
        return
    check_served_count(f"the number of rows of {w.name}", features, MOST_ROWS)
    # Rows move in pieces of 16 bytes, and x is never narrower than w by the time that they meet.
    multiple = 8 if format is None else 32 if CODES[FORMATS[format].code].bits == 4 else 16
    if depth % multiple != 0 and not any_depth:
        raise UnsupportedError(
            f"K is {depth}; on a GPU it must be a multiple of {multiple} for {w.name} in {format or w.dtype}"
        )


def check_gate_scales(w: Operand[Array], interleaved: bool) -> None:
    if interleaved and w.global_scale is not None and w.global_scale.shape[1:] == (2,):
        raise ValueError(f"{w.global_scale.name} has one for each half of the rows, so the rows cannot be interleaved")


def check_result(
    x: Array, w: Array, out: Array | None, out_dtype: str | None, plain_dtype: str | None, on_gpu: bool
) -> Allocation:
    if x.shape[-1] != w.shape[-1]:
        raise ValueError(f"x and w must end in the same K, but their shapes are {list(x.shape)} and {list(w.shape)}")
    dtype = out_dtype or (out.dtype if out is not None else plain_dtype or "bfloat16")
    check_float(Array("out_dtype" if out_dtype else "out", (), dtype, ()), on_gpu)
    if on_gpu:
        check_served_count("the number of rows of x", math.prod(x.shape[:-1]), MOST_ROWS)
    return Allocation((*x.shape[:-1], w.shape[-2]), dtype)
