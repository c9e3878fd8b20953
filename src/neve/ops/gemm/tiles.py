"""The tiles that a GEMM kernel's variant has, as its C++ lists them."""

import functools
from typing import NamedTuple

from neve.build.kernel import Kernel
from neve.ops.gemm.forms import Variant
from neve.runtime.exports import read_facts
from neve.runtime.gpu import Gpu


class Tile(NamedTuple):
    features: int
    tokens: int
    swap_ab: bool
    """Whether the weights are the tensor cores' A operand, so that features are the tile's rows."""
    resident: int
    """How many blocks an SM holds."""
    stages: int
    depth: int
    """A stage's columns of K."""
    most_splits: int
    """The widest split-K, which is among the blocks of a cluster."""


@functools.cache
def tiles_of(kernel: Kernel, variant: Variant, gpu: Gpu) -> tuple[Tile, ...]:
    listed = (Tile(**facts) for facts in read_facts(kernel, gpu, **variant._asdict()))  # type: ignore[arg-type]
    return tuple(tile._replace(swap_ab=bool(tile.swap_ab)) for tile in listed)
