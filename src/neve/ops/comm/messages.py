"""How a message is cut, from what all ranks know alike, so that they choose alike. Needs no framework."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from neve.runtime.arrays import ceil_div, round_up

# Every rank must cut a message alike before it loads a kernel, so these repeat rounds.cuh. A test compares them.
MOST_RANKS = 8
_MOST_BLOCKS = 64
FLAG_BYTES = 2 * _MOST_BLOCKS * MOST_RANKS * 8
STATE_WORDS = _MOST_BLOCKS + 1
RUN_BYTES = 16

MOST_BYTES = 2**30
_SMALLEST_CHUNK = 4096
# What a link would carry in the time of a second round. From NVLink's published rate and latency; not measured.
_BYTES_OF_A_ROUND = 2**20


def inbox_bytes(max_bytes: int) -> int:
    """An inbox also has room for the last block's padding."""
    return round_up(max_bytes + max_bytes // 32, 512) + 4 * MOST_RANKS * _SMALLEST_CHUNK


def window_bytes(max_bytes: int) -> int:
    return FLAG_BYTES + 2 * inbox_bytes(max_bytes)


def carried_bytes(window: int) -> int:
    """The `max_bytes` that a window of this size serves, in whole runs."""
    return min((window - window_bytes(0) - 1024) // 66 * 32 // RUN_BYTES * RUN_BYTES, MOST_BYTES)


def digest(*call: object) -> int:
    return zlib.crc32(repr(call).encode())


class Reduction(NamedTuple):
    """Both sizes are in runs. In a two-shot all-reduce the slice is less than the chunk."""

    chunk: int
    slice: int


def plan_reduction(size: int, row: int | None, ranks: int, max_bytes: int) -> Reduction | None:
    """Cuts a message of `size` bytes, or gives None if it does not fit. A block takes whole rows, if it has any."""
    if size > max_bytes:
        return None
    chunk = round_up(ceil_div(size, _MOST_BLOCKS), row or _SMALLEST_CHUNK) // RUN_BYTES
    slots = ceil_div(size, chunk * RUN_BYTES) * ranks
    saved_by_two_shots = size * (ranks - 1) * (1 - 2 / ranks)
    slices = [chunk] * (saved_by_two_shots <= _BYTES_OF_A_ROUND) + [ceil_div(chunk, ranks)]
    return next(
        (Reduction(chunk, length) for length in slices if slots * length * RUN_BYTES <= inbox_bytes(max_bytes)), None
    )


class Exchange(NamedTuple):
    """Every rank's x is cut along `scatter_dim`, or sent whole. What arrives is joined along `gather_dim`."""

    shape: Sequence[int]
    """The shape of this rank's x."""
    scatter_dim: int | None
    gather_dim: int
    scattered: Sequence[int]
    gathered: Sequence[int]
    """Each rank's part of those dimensions."""

    def piece_shape(self, sender: int, receiver: int) -> list[int]:
        shape = list(self.shape)
        shape[self.gather_dim] = self.gathered[sender]
        if self.scatter_dim is not None:
            shape[self.scatter_dim] = self.scattered[receiver]
        return shape

    def out_shape(self, rank: int) -> list[int]:
        shape = self.piece_shape(rank, rank)
        shape[self.gather_dim] = sum(self.gathered)
        return shape

    def largest_piece(self) -> int:
        sender, receiver = (sizes.index(max(sizes)) for sizes in (self.gathered, self.scattered))
        return math.prod(self.piece_shape(sender, receiver))

    def pieces(self, rank: int, itemsize: int) -> list[tuple[int, int, int, int]]:
        """Lists the pieces as exchange.cu takes them."""
        if self.scatter_dim is None:
            whole = math.prod(self.shape) * itemsize
            sent = [(0, whole, whole, whole)] * len(self.gathered)
        else:
            sent = _cut(self.shape, self.scatter_dim, self.scattered, itemsize)
        return sent + _cut(self.out_shape(rank), self.gather_dim, self.gathered, itemsize)


def plan_exchange(largest_piece_bytes: int) -> tuple[int, int]:
    """A block's bytes of each piece, and the blocks."""
    chunk = round_up(ceil_div(largest_piece_bytes, _MOST_BLOCKS), _SMALLEST_CHUNK)
    return chunk, ceil_div(largest_piece_bytes, chunk)


def _cut(shape: Sequence[int], dim: int, sizes: Sequence[int], itemsize: int) -> list[tuple[int, int, int, int]]:
    rows, step = math.prod(shape[:dim]), math.prod(shape[dim + 1 :]) * itemsize
    return [(sum(sizes[:i]) * step, shape[dim] * step, size * step, rows * size * step) for i, size in enumerate(sizes)]
