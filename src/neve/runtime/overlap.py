"""The rule of aliasing: a call gives what it would if it read all its inputs before it wrote anything.

So an input that shares memory with a written tensor is copied first, and written tensors that share any are refused.
The test is exact, element by element, as interleaved views of one pool are common and share nothing.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from neve.runtime.arrays import Array
from neve.runtime.records import picker

# The exact test is NP-hard. Layouts that take more steps than this count as overlapping.
_MOST_WORK = 100_000
_SOME_ADDRESS = 2**60


class Aliasing:
    """The tensors of one signature. `in_place` are an input and an output that may be the very same view."""

    def __init__(self, read: Sequence[Array], written: Sequence[Array], in_place: tuple[Array, Array] | None) -> None:
        for array in written:
            if array.size > 0 and not array.is_contiguous() and _overlaps_itself(array):
                raise ValueError(f"{array.name} is written, so its elements must not overlap (strides {array.strides})")
        self._arrays, self._written = [*written, *read], len(written)
        self._extents = [_extent(array) for array in self._arrays]
        self._in_place = in_place if in_place and in_place[0][1:4] == in_place[1][1:4] else None
        self.pick = picker([array.slot for array in self._arrays])

    def with_rows(self, slots: Sequence[int], rows: int) -> "Aliasing":
        """Returns the aliasing of a signature in which those tensors have so many rows."""
        arrays = [x._replace(shape=(rows, *x.shape[1:])) if x.slot in slots else x for x in self._arrays]
        return Aliasing(arrays[self._written :], arrays[: self._written], None)

    def find_inputs_to_copy(self, *addresses: int) -> list[int]:
        """Takes the tensors' addresses in the order that `pick` gives, and returns slots."""
        copied = set()
        for i in range(self._written):
            written, first, end = self._arrays[i], addresses[i], addresses[i] + self._extents[i]
            for j in range(i + 1, len(addresses)):
                if addresses[j] >= end or first >= addresses[j] + self._extents[j]:
                    continue
                other, distance = self._arrays[j], addresses[j] - first
                if (distance == 0 and (other, written) == self._in_place) or not _share(written, other, distance):
                    continue
                if j < self._written:
                    raise ValueError(f"{written.name} and {other.name} are both written, so they must not overlap")
                copied.add(other.slot)
        return sorted(copied)


# An engine comes back to the same few addresses, as torch's allocator does.
inputs_to_copy = functools.lru_cache(16384)(Aliasing.find_inputs_to_copy)


def _extent(array: Array) -> int:
    last = 0
    for length, stride in zip(array.shape, array.strides, strict=True):
        if length == 0:
            return 0
        last += (length - 1) * stride
    return (last + 1) * array.itemsize


def _overlaps_itself(array: Array) -> bool:
    """Two elements that meet differ first in some axis, and moving both alike takes the first's index there to 0."""
    reach = 1
    for stride, length in sorted(zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride < reach:
            break
        reach += (length - 1) * stride
    else:
        return False
    for axis, length in enumerate(array.shape):
        inner, strides = array.shape[axis + 1 :], array.strides[axis:]
        first, later = (array._replace(shape=(count, *inner), strides=strides) for count in (1, length - 1))
        if length > 1 and _share(first, later, strides[0] * array.itemsize):
            return True
    return False


@functools.lru_cache(4096)
def _share(first: Array, second: Array, distance: int) -> bool:
    import numpy as np

    def at(array: Array, address: int) -> Any:
        """NumPy compares the layouts, and never reads the memory."""
        strides = tuple(stride * array.itemsize for stride in array.strides)
        layout = {"shape": array.shape, "strides": strides, "typestr": f"|V{array.itemsize}", "data": (address, True)}
        return np.asarray(SimpleNamespace(__array_interface__={**layout, "version": 3}))

    try:
        views = at(first, _SOME_ADDRESS), at(second, _SOME_ADDRESS + distance)
        return bool(np.shares_memory(*views, _MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
