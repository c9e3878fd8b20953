"""Argument rules in terms of shapes and dtype names, so that they need no framework."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from neve.build.errors import UnsupportedError
from neve.build.own import SERVED_FLOATS

FLOATS = ("bfloat16", "float16", "float32", "float64")
INDICES = ("int32", "int64")
INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38
SMALLEST_NORMAL = 2.0**-126
VECTOR = 8
"""Kernels move rows in runs of this many elements."""


class Array(NamedTuple):
    """An argument of a call, without its data."""

    name: str
    shape: Sequence[int]
    dtype: str


class Allocation(NamedTuple):
    shape: Sequence[int]
    dtype: str
    strides: Sequence[int] | None = None

    def all_strides(self) -> tuple[int, ...]:
        """Contiguous ones, if none are given."""
        if self.strides is not None:
            return tuple(self.strides)
        strides = [1] * len(self.shape)
        for axis in range(len(strides) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(self.shape[axis], 1)
        return tuple(strides)


class Plan(NamedTuple):
    """What the rules make of a call: the op's outputs, None for one that is not wanted, and its scalars."""

    outputs: Sequence[Allocation | None]
    constants: tuple[Any, ...]


Arrays = Mapping[str, Array]


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def check_dtype(array: Array, allowed: Sequence[str]) -> None:
    if array.dtype not in allowed:
        raise TypeError(f"{array.name} must be {' or '.join(allowed)}, not {array.dtype}")


def check_served_dtype(array: Array, served: Sequence[str]) -> None:
    if array.dtype not in served:
        raise UnsupportedError(f"{array.name} is {array.dtype}; on a GPU it must be {' or '.join(served)}")


def check_float(array: Array, kernel: bool) -> None:
    check_dtype(array, FLOATS)
    if kernel:
        check_served_dtype(array, SERVED_FLOATS)


def check_axes(array: Array, *axes: str) -> None:
    if len(array.shape) != len(axes):
        raise ValueError(f"{array.name} must be [{', '.join(axes)}], but its shape is {list(array.shape)}")


def check_shape(array: Array, shape: Sequence[int], reason: str) -> None:
    if tuple(array.shape) != tuple(shape):
        raise ValueError(f"{array.name} must have shape {list(shape)} ({reason}), not {list(array.shape)}")


def check_served_count(what: str, count: int, limit: int = INT32_MAX) -> None:
    if count > limit:
        raise UnsupportedError(f"{what} is {count}; on a GPU it must be at most {limit}")


def as_float(name: str, value: Any, low: float = -FLOAT32_MAX) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number = float(value)
    if not low <= number <= FLOAT32_MAX:
        bound = "" if low == -FLOAT32_MAX else f" and at least {low}"
        raise ValueError(f"{name} must be finite in float32{bound}, not {value}")
    return number


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def as_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer or None, not {type(value).__name__}")
    count = value if isinstance(value, int) else int(value)
    if count < 0:
        raise ValueError(f"{name} must be at least 0, or None for no limit, not {value}")
    return count


def as_positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value if isinstance(value, int) else int(value)
