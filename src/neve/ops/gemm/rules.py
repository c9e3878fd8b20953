"""Argument rules for the products. Needs no framework."""

import math
from collections.abc import Sequence
from typing import Any

from neve.build.errors import UnsupportedError
from neve.build.own import HALF
from neve.ops.quant import rules as quant_rules
from neve.ops.quant.formats import CODES, Encoding
from neve.runtime import rows
from neve.runtime.rules import (
    FLOATS,
    INDICES,
    Allocation,
    Array,
    Arrays,
    Plan,
    as_positive,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_served_dtype,
    check_shape,
)

PLAIN = -1
"""The code of an operand that is not quantised."""

Encodings = Sequence[Encoding | None]

_MOST_ROWS = 2**30


def plan_linear(
    arrays: Arrays, kernel: bool, encodings: Encodings, out_dtype: str | None, batch_invariant: bool
) -> Plan:
    (x, w), constants, dtype = check_operands(arrays, ("x", "w"), encodings, kernel)
    if len(w.shape) not in (2, 3):
        raise ValueError(f"w must be [N, K] or [G, N, K], but its shape is {list(w.shape)}")
    if len(w.shape) == 3 and (len(x.shape) != 3 or x.shape[0] != w.shape[0]):
        raise ValueError(f"x must be [{w.shape[0]}, M, {w.shape[2]}], as w is {list(w.shape)}, not {list(x.shape)}")
    out, bias = _plan_result(arrays, x, w, out_dtype, dtype, kernel), arrays.get("bias")
    any_depth = not any(encodings) and cublas_serves(x.dtype, out.dtype, bias and bias.dtype, batch_invariant)
    check_weight(arrays, "bias", w, encodings[1], kernel, any_depth)
    return Plan([out], (*constants, batch_invariant))


def plan_grouped_linear(arrays: Arrays, kernel: bool, encodings: Encodings, out_dtype: str | None) -> Plan:
    (x, w), constants, dtype = check_operands(arrays, ("x", "w"), encodings, kernel)
    check_axes(x, "rows", "K")
    check_axes(w, "G", "N", "K")
    offsets, matrices = arrays["offsets"], as_positive("the number of matrices in w", w.shape[0])
    check_dtype(offsets, INDICES)
    check_axes(offsets, "segments + 1")
    if "weight_ids" not in arrays:
        check_shape(offsets, [matrices + 1], "without weight_ids, one more than w has matrices")
    segments = as_positive("the length of offsets", offsets.shape[0]) - 1
    for name in ("lens", "weight_ids"):
        if name in arrays:
            check_dtype(arrays[name], INDICES)
            check_shape(arrays[name], [segments], "one fewer than offsets")
    if kernel:
        check_served_count("the length of offsets", segments + 1, _MOST_ROWS)
    out = _plan_result(arrays, x, w, out_dtype, dtype, kernel)
    check_weight(arrays, "bias", w, encodings[1], kernel)
    return Plan([out], (*constants, "out" not in arrays))


def cublas_serves(dtype: str, out_dtype: str, bias_dtype: str | None, batch_invariant: bool) -> bool:
    return not batch_invariant and out_dtype == dtype and bias_dtype in (None, dtype)


def check_operands(
    arrays: Arrays, names: Sequence[str], encodings: Encodings, kernel: bool
) -> tuple[list[Array], list[Any], str | None]:
    """What they stand for, their constants, and the dtype of those that are not quantised."""
    constants: list[Any] = []
    operands, plain = [], None
    for name, encoding in zip(names, encodings, strict=True):
        shape, own = _check_operand(arrays, name, encoding, kernel)
        operands.append(arrays[name]._replace(shape=shape))
        constants.extend(own)
        if encoding is None:
            plain = plain or arrays[name]
            if arrays[name].dtype != plain.dtype:
                raise TypeError(f"{name} must be {plain.dtype}, like {plain.name}, not {arrays[name].dtype}")
    return operands, constants, plain and plain.dtype


def check_weight(
    arrays: Arrays, bias_name: str, w: Array, encoding: Encoding | None, kernel: bool, any_depth: bool = False
) -> None:
    """And its bias, if there is one."""
    *matrices, features, depth = w.shape
    if (bias := arrays.get(bias_name)) is not None:
        check_float(bias, kernel)
        check_shape(bias, [*matrices, features] if len(bias.shape) > 1 else [features], f"one for each row of {w.name}")
    if not kernel:
        return
    check_served_count(f"the number of rows of {w.name}", features, _MOST_ROWS)
    # Rows move in pieces of 16 bytes, and x is never narrower than w by the time that they meet.
    multiple = 8 if encoding is None else 32 if CODES[encoding.code].bits == 4 else 16
    if depth % multiple != 0 and not any_depth:
        form = w.dtype if encoding is None else encoding.format
        raise UnsupportedError(f"K is {depth}; on a GPU it must be a multiple of {multiple} for {w.name} in {form}")


def _plan_result(
    arrays: Arrays, x: Array, w: Array, out_dtype: str | None, plain: str | None, kernel: bool
) -> Allocation:
    if x.shape[-1] != w.shape[-1]:
        raise ValueError(f"x and w must end in the same K, but their shapes are {list(x.shape)} and {list(w.shape)}")
    default = arrays["out"].dtype if "out" in arrays else plain or "bfloat16"
    out = Array("out_dtype" if out_dtype else "out", (*x.shape[:-1], w.shape[-2]), out_dtype or default)
    check_float(out, kernel)
    if kernel:
        check_served_count("the number of rows of x", math.prod(x.shape[:-1]), _MOST_ROWS)
    return Allocation(out.shape, out.dtype)


def _check_operand(
    arrays: Arrays, name: str, encoding: Encoding | None, kernel: bool
) -> tuple[Sequence[int], tuple[Any, ...]]:
    """Its shape and its constants."""
    data = arrays[name]
    if encoding is not None:
        parts = {**arrays, f"{name}.data": data._replace(name=f"{name}.data")}
        shape = quant_rules.check_quantized(parts, name, encoding, kernel)
        if name == "x" and (scale := arrays.get("x.global_scale")) and math.prod(scale.shape) != 1:
            raise ValueError(f"x.global_scale must be one number, but its shape is {list(scale.shape)}")
        return shape, quant_rules.operand_constants(shape, encoding, kernel)
    if data.dtype not in FLOATS:
        raise TypeError(f"{name} must be {' or '.join(FLOATS)}, or a Quantized with its scales, not {data.dtype}")
    rows.check_row_shape(data, kernel)
    if kernel:
        check_served_dtype(data, HALF)
    return data.shape, (PLAIN, 1, 1, False, False)
