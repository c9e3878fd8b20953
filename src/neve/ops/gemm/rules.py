"""Argument rules for `linear`. Needs no framework."""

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
    Allocation,
    Array,
    Arrays,
    Plan,
    check_float,
    check_served_count,
    check_served_dtype,
    check_shape,
)

PLAIN = -1
"""The code of an operand that is not quantised."""
CONSTANTS = f"{quant_rules.operand_schema('x')}, {quant_rules.operand_schema('w')}, bool batch_invariant"

_MOST_ROWS = 2**30


def plan_linear(
    arrays: Arrays, kernel: bool, x_encoding: Encoding | None, w_encoding: Encoding | None, out_dtype: str | None,
    batch_invariant: bool,
) -> Plan:  # fmt: skip
    x_shape, x_constants = _check_operand(arrays, "x", x_encoding, kernel)
    w_shape, w_constants = _check_operand(arrays, "w", w_encoding, kernel)
    plain = [arrays[name].dtype for name, encoding in (("x", x_encoding), ("w", w_encoding)) if encoding is None]
    if len(plain) == 2 and plain[0] != plain[1]:
        raise TypeError(f"w must be {plain[0]}, like x, not {plain[1]}")
    _check_shapes(x_shape, w_shape)
    *matrices, features, depth = w_shape
    if (bias := arrays.get("bias")) is not None:
        check_float(bias, kernel)
        check_shape(bias, [*matrices, features] if len(bias.shape) > 1 else [features], "one for each row of w")

    default = arrays["out"].dtype if "out" in arrays else plain[0] if plain else "bfloat16"
    out = Array("out_dtype" if out_dtype else "out", (*x_shape[:-1], features), out_dtype or default)
    check_float(out, kernel)
    if kernel:
        check_served_count("the number of rows of w", features, _MOST_ROWS)
        check_served_count("the number of rows of x", math.prod(x_shape[:-1]), _MOST_ROWS)
        if len(plain) < 2 or not cublas_serves(plain[0], out.dtype, bias and bias.dtype, batch_invariant):
            _check_depth(depth, w_encoding)
    return Plan([Allocation(out.shape, out.dtype)], (*x_constants, *w_constants, batch_invariant))


def cublas_serves(dtype: str, out_dtype: str, bias_dtype: str | None, batch_invariant: bool) -> bool:
    return not batch_invariant and out_dtype == dtype and bias_dtype in (None, dtype)


def _check_operand(
    arrays: Arrays, name: str, encoding: Encoding | None, kernel: bool
) -> tuple[Sequence[int], tuple[Any, ...]]:
    """Its shape and its constants."""
    data = arrays[name]
    if encoding is not None:
        parts = {**arrays, f"{name}.data": data._replace(name=f"{name}.data")}
        shape = quant_rules.check_quantized(parts, name, encoding, kernel)
        return shape, quant_rules.operand_constants(shape, encoding, kernel)
    if data.dtype not in FLOATS:
        raise TypeError(f"{name} must be {' or '.join(FLOATS)}, or a Quantized with its scales, not {data.dtype}")
    rows.check_row_shape(data, kernel)
    if kernel:
        check_served_dtype(data, HALF)
    return data.shape, (PLAIN, 1, 1, False, False)


def _check_shapes(x: Sequence[int], w: Sequence[int]) -> None:
    if len(w) not in (2, 3):
        raise ValueError(f"w must be [N, K] or [G, N, K], but its shape is {list(w)}")
    if x[-1] != w[-1]:
        raise ValueError(
            f"x must be [..., K] and w [N, K] with the same K, but their shapes are {list(x)} and {list(w)}"
        )
    if len(w) == 3 and (len(x) != 3 or x[0] != w[0]):
        raise ValueError(f"x must be [{w[0]}, M, {w[2]}], as w is {list(w)}, but its shape is {list(x)}")


def _check_depth(depth: int, w: Encoding | None) -> None:
    """Rows move in pieces of 16 bytes. x is never narrower than w by the time that they meet."""
    multiple = 8 if w is None else 32 if CODES[w.code].bits == 4 else 16
    if depth % multiple != 0:
        why = f"for w in {w.format}" if w else "unless x, w, bias and the result share a dtype, without batch_invariant"
        raise UnsupportedError(f"K is {depth}; on a GPU it must be a multiple of {multiple} {why}")
