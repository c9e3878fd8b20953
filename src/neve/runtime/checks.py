"""Argument checks in terms of shapes and dtype names, so that they need no framework."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

from neve.build.errors import UnsupportedError
from neve.build.own import SERVED_FLOATS
from neve.runtime.arrays import VECTOR, Allocation, Array

FLOATS = ("bfloat16", "float16", "float32", "float64")
INDICES = ("int32", "int64")
INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38
SMALLEST_NORMAL = 2.0**-126

Outputs = dict[str, Allocation]
"""What an operator's check returns: each result that the call has, by its field."""


def check_dtype(array: Array, allowed: Sequence[str]) -> None:
    if array.dtype not in allowed:
        raise TypeError(f"{array.name} must be {' or '.join(allowed)}, not {array.dtype}")


def check_served_dtype(array: Array, served: Sequence[str]) -> None:
    if array.dtype not in served:
        raise UnsupportedError(f"{array.name} is {array.dtype}; on a GPU it must be {' or '.join(served)}")


def check_float(array: Array, on_gpu: bool) -> None:
    check_dtype(array, FLOATS)
    if on_gpu:
        check_served_dtype(array, SERVED_FLOATS)


def check_axes(array: Array, *axes: str, hint: str = "") -> None:
    if len(array.shape) != len(axes):
        raise ValueError(f"{array.name} must be [{', '.join(axes)}], but its shape is {list(array.shape)}{hint}")


def check_shape(array: Array, shape: Sequence[int], reason: str) -> None:
    if array.shape != tuple(shape):
        raise ValueError(f"{array.name} must have shape {list(shape)} ({reason}), not {list(array.shape)}")


def check_served_count(what: str, count: int, limit: int = INT32_MAX) -> None:
    if count > limit:
        raise UnsupportedError(f"{what} is {count}; on a GPU it must be at most {limit}")


def check_in_vectors(array: Array) -> None:
    """Refuses a misaligned tensor that would be too large to copy."""
    if not array.is_in_vectors():
        raise UnsupportedError(
            f"on a GPU every row of {array.name} must start on a multiple of {VECTOR} elements, but it starts "
            f"{array.address % (VECTOR * array.itemsize)} bytes past one, and its strides are {array.strides}"
        )


def index_output(given: Array | None, shape: Sequence[int]) -> Allocation:
    """Indices are returned as int64, unless the caller brings an int32 buffer."""
    if given is not None:
        check_dtype(given, INDICES)
    return Allocation(shape, "int64" if given is None else given.dtype)


def as_float(name: str, value: Any, low: float = -FLOAT32_MAX) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number = float(value)
    if not low <= number <= FLOAT32_MAX:
        bound = "" if low == -FLOAT32_MAX else f" and at least {low}"
        raise ValueError(f"{name} must be finite in float32{bound}, not {value}")
    return number


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return value if isinstance(value, int) else int(value)


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def as_count(name: str, value: Any) -> int:
    if (count := as_integer(name, value)) < 0:
        raise ValueError(f"{name} must be at least 0, or None for no limit, not {value}")
    return count


def as_positive(name: str, value: Any) -> int:
    if (count := as_integer(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return count
