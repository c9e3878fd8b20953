"""Checks that the operators on the row loop (include/neve/rows/) share. Needs no framework."""

import math

from neve.build.errors import UnsupportedError
from neve.runtime.arrays import VECTOR, Array
from neve.runtime.checks import INT32_MAX, check_float

_MOST_AXES = 5
_WIDEST_ROW = 2**30


def check_row_shape(name: str, shape: tuple[int, ...], on_gpu: bool) -> None:
    if len(shape) == 0 or shape[-1] == 0:
        raise ValueError(f"{name} must be [..., width] with a width of at least 1, but its shape is {list(shape)}")
    if not on_gpu:
        return
    if len(shape) > _MOST_AXES:
        raise UnsupportedError(f"{name} has {len(shape)} dimensions; on a GPU it may have at most {_MOST_AXES}")
    if shape[-1] > _WIDEST_ROW:
        raise UnsupportedError(f"the width of {name} is {shape[-1]}; on a GPU it must be at most {_WIDEST_ROW}")
    if math.prod(shape[:-1]) * ((shape[-1] + VECTOR - 1) // VECTOR) > INT32_MAX:
        raise UnsupportedError(
            f"{name} has {math.prod(shape)} elements; on a GPU it may have at most {VECTOR * INT32_MAX}, with each row "
            f"counted as a multiple of {VECTOR}"
        )


def check_float_rows(x: Array, on_gpu: bool) -> None:
    check_float(x, on_gpu)
    check_row_shape(x.name, x.shape, on_gpu)


def check_broadcast(operand: Array, x: Array, row: tuple[int, ...]) -> None:
    """`operand` must end in the shape `row`, and what comes before must broadcast to x's rows."""
    outer = len(operand.shape) - len(row)
    fits = 0 <= outer < len(x.shape) and tuple(operand.shape[outer:]) == row
    if fits:
        for given, size in zip(operand.shape[:outer], x.shape[len(x.shape) - 1 - outer : -1], strict=True):
            fits = fits and (given == 1 or given == size)
    if not fits:
        raise ValueError(
            f"{operand.name} must end in {list(row)} and broadcast to {[*x.shape[:-1], *row]}, to go with {x.name}, "
            f"but its shape is {list(operand.shape)}"
        )
