"""Rules that the operators on the row loop (include/neve/rows/) share. Needs no framework."""

import math

from neve.build.own import SERVED_FLOATS
from neve.runtime.rules import FLOATS, Array, check_dtype, check_served_count, check_served_dtype

_MOST_AXES = 5
_WIDEST_ROW = 2**30


def check_row_shape(x: Array, kernel: bool) -> None:
    if len(x.shape) == 0 or x.shape[-1] == 0:
        raise ValueError(f"{x.name} must be [..., width] with a width of at least 1, but its shape is {list(x.shape)}")
    if kernel:
        check_served_count(f"the number of dimensions of {x.name}", len(x.shape), _MOST_AXES)
        check_served_count(f"the width of {x.name}", x.shape[-1], _WIDEST_ROW)
        check_served_count(f"an eighth of the size of {x.name}", math.prod(x.shape[:-1]) * ((x.shape[-1] + 7) // 8))


def check_float_rows(x: Array, kernel: bool) -> None:
    check_dtype(x, FLOATS)
    check_row_shape(x, kernel)
    if kernel:
        check_served_dtype(x, SERVED_FLOATS)


def check_operand_dtype(operand: Array, x: Array) -> None:
    check_dtype(operand, [x.dtype] if x.dtype == "float32" else [x.dtype, "float32"])


def check_broadcast(operand: Array, x: Array, row: tuple[int, ...]) -> None:
    """`operand` must end in the shape `row`, and what comes before must broadcast to x's rows."""
    outer = len(operand.shape) - len(row)
    fits = 0 <= outer < len(x.shape) and tuple(operand.shape[outer:]) == row
    if fits:
        for own, size in zip(operand.shape[:outer], x.shape[len(x.shape) - 1 - outer : -1], strict=True):
            fits = fits and (own == 1 or own == size)
    if not fits:
        raise ValueError(
            f"{operand.name} must end in {list(row)} and broadcast to {[*x.shape[:-1], *row]}, to go with {x.name}, "
            f"but its shape is {list(operand.shape)}"
        )
