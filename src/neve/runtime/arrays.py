"""Tensors without their data, which is all that checks and launch decisions see. Needs no framework."""

from collections.abc import Sequence
from typing import NamedTuple

VECTOR = 8
"""Kernels move rows in runs of this many elements."""
ADDRESS_PERIOD = 32
"""No kernel needs rows that are aligned to more bytes than this."""

_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "int16": 2, "uint16": 2, "float32": 4, "int32": 4, "uint32": 4}
_ITEM_BYTES |= {"float64": 8, "int64": 8, "uint64": 8, "complex32": 4, "complex64": 8, "complex128": 16}


class Array(NamedTuple):
    name: str
    """What the caller knows it by, for errors."""
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    slot: int = -1
    """Where the tensor itself stands among a call's values when the steps run."""
    address: int = 0
    """The address of its first byte, modulo `ADDRESS_PERIOD`."""
    needs_gradient: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        size = 1
        for length in self.shape:
            size *= length
        return size

    @property
    def itemsize(self) -> int:
        return _ITEM_BYTES.get(self.dtype, 1)

    def is_contiguous(self) -> bool:
        expected = 1
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length > 1 and stride != expected:
                return False
            expected *= length
        return True

    def rows_start_on(self, alignment: int) -> bool:
        """Whether every row starts on a multiple of so many bytes."""
        itemsize = self.itemsize
        for length, stride in zip(self.shape[:-1], self.strides, strict=False):
            if stride * itemsize % alignment != 0 and length > 1:
                return False
        return self.address % alignment == 0

    def is_in_vectors(self) -> bool:
        """Whether every row starts on a multiple of `VECTOR` elements."""
        return self.rows_start_on(VECTOR * self.itemsize)


class Allocation(NamedTuple):
    """A result that a call will have."""

    shape: Sequence[int]
    dtype: str
    strides: Sequence[int] | None = None
    """None for contiguous ones."""


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * (shape[axis] or 1)
    return tuple(strides)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
