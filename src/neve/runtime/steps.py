"""What a call does on a GPU, as data: its launches, its scratch and its views. Needs no framework."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from neve.build.kernel import Kernel, Variant
from neve.runtime.arrays import ADDRESS_PERIOD, Array, contiguous_strides
from neve.runtime.gpu import Gpu


class Launch(NamedTuple):
    kernel: Kernel
    variant: Variant
    arguments: dict[str, Any]
    """The keys are the names of the launcher's parameters."""


class TorchStep(NamedTuple):
    """A call of cuBLAS, a copy or a collective. The function gets a tensor in place of each `Array`."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]


class Steps:
    """An operator describes a call to this once for each signature. It holds no tensor."""

    def __init__(self, gpu: Gpu, slot_count: int) -> None:
        self.gpu, self.slot_count = gpu, slot_count
        self.steps: list[Launch | TorchStep] = []
        self.allocations: list[Array] = []
        self.views: list[tuple[Array, Array, int]] = []
        """Each view, what it is a view of, and how many elements further on it starts."""

    def launch(self, kernel: Kernel, variant: Variant, /, **arguments: Any) -> None:
        self.steps.append(Launch(kernel, variant, arguments))

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        self.steps.append(TorchStep(function, arguments))

    def empty(self, shape: Sequence[int], dtype: str, strides: Sequence[int] | None = None) -> Array:
        """Scratch from torch's allocator, which is not initialised and lives for the call."""
        array = Array("scratch", tuple(shape), dtype, tuple(strides or contiguous_strides(shape)), self._new_slot())
        self.allocations.append(array)
        return array

    def view(self, base: Array, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
        """It starts so many elements after `base` does."""
        address = (base.address + offset * base.itemsize) % ADDRESS_PERIOD
        array = Array(base.name, tuple(shape), base.dtype, tuple(strides), self._new_slot(), address)
        self.views.append((array, base, offset))
        return array

    def transposed(self, base: Array) -> Array:
        shape, strides = base.shape, base.strides
        return self.view(base, (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))

    def with_axis(self, base: Array, axis: int) -> Array:
        shape, strides = base.shape, base.strides
        return self.view(base, (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def flattened(self, base: Array, axes: int) -> Array:
        """Makes the first `axes` dimensions one. The result is a copy unless `flattens_in_place`."""
        if axes == 1:
            return base
        base = base if flattens_in_place(base, axes) else self.copied(base)
        leading = Array("", base.shape[:axes], base.dtype, ())
        stride = next((base.strides[axis] for axis in reversed(range(axes)) if base.shape[axis] > 1), 0)
        return self.view(base, (leading.size, *base.shape[axes:]), (stride, *base.strides[axes:]))

    def add(self, destination: Array, source: Array) -> None:
        self.run(_add, destination, source)

    def copy(self, destination: Array, source: Array) -> None:
        if destination.slot != source.slot:
            self.run(_copy, destination, source)

    def copied(self, source: Array, dtype: str | None = None) -> Array:
        """A contiguous copy."""
        self.copy(copy := self.empty(source.shape, dtype or source.dtype), source)
        return copy

    def contiguous(self, source: Array) -> Array:
        return source if source.is_contiguous() else self.copied(source)

    def in_vectors(self, source: Array) -> Array:
        """The tensor itself, or a copy of it whose rows kernels can move in vectors."""
        return source if source.is_in_vectors() else self.copied(source)

    def _new_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1


def flattens_in_place(array: Array, axes: int) -> bool:
    expected = None
    for axis in reversed(range(axes)):
        if array.shape[axis] > 1:
            if expected not in (None, array.strides[axis]):
                return False
            expected = array.strides[axis] * array.shape[axis]
    return True


def _copy(destination: Any, source: Any) -> None:
    destination.copy_(source)


def _add(destination: Any, source: Any) -> None:
    destination.add_(source)
