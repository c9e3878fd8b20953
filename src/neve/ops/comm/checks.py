"""The collectives' argument checks. Needs no framework."""

import operator
from collections.abc import Sequence
from typing import Any

from neve.ops.comm.messages import Exchange
from neve.runtime.arrays import Array


def plan_all_gather(x: Array, dim: int, sizes: Sequence[int] | None, rank: int, ranks: int) -> Exchange:
    dim = _as_dim("dim", dim, x)
    return Exchange(x.shape, None, dim, [0] * ranks, _gathered(x, dim, sizes, rank, ranks))


def plan_all_to_all(
    x: Array, scatter_dim: int, gather_dim: int, sizes: Sequence[int] | None, sizes_dim: int | None, rank: int,
    ranks: int,
) -> Exchange:  # fmt: skip
    scatter_dim, gather_dim = _as_dim("scatter_dim", scatter_dim, x), _as_dim("gather_dim", gather_dim, x)
    if scatter_dim == gather_dim:
        raise ValueError(f"scatter_dim and gather_dim must differ, but both are {scatter_dim}")
    sizes_dim = min(scatter_dim, gather_dim) if sizes_dim is None else _as_dim("sizes_dim", sizes_dim, x)
    if sizes_dim not in (scatter_dim, gather_dim):
        raise ValueError(f"sizes_dim must be scatter_dim or gather_dim, not {sizes_dim}")
    length = x.shape[scatter_dim]
    if sizes is not None and sizes_dim == scatter_dim:
        if sum(scattered := _as_sizes(sizes, ranks)) != length:
            raise ValueError(f"sizes add up to {sum(scattered)}, but dimension {scatter_dim} of x is {length}")
    elif length % ranks != 0:
        raise ValueError(f"dimension {scatter_dim} of x is {length}, which does not divide among {ranks} ranks")
    else:
        scattered = [length // ranks] * ranks
    gathered = _gathered(x, gather_dim, sizes if sizes_dim == gather_dim else None, rank, ranks)
    return Exchange(x.shape, scatter_dim, gather_dim, scattered, gathered)


def _gathered(x: Array, dim: int, sizes: Sequence[int] | None, rank: int, ranks: int) -> list[int]:
    gathered = [x.shape[dim]] * ranks if sizes is None else _as_sizes(sizes, ranks)
    if gathered[rank] != x.shape[dim]:
        raise ValueError(f"sizes gives rank {rank} {gathered[rank]}, but dimension {dim} of its x is {x.shape[dim]}")
    return gathered


def _as_sizes(sizes: Any, ranks: int) -> list[int]:
    if not isinstance(sizes, (list, tuple)) or not all(hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"sizes must be a list of integers, not {sizes!r}")
    if len(sizes) != ranks or min(sizes) < 0:
        raise ValueError(f"sizes must hold a count of 0 or more for each of {ranks} ranks, not {list(sizes)}")
    return [size if isinstance(size, int) else operator.index(size) for size in sizes]


def _as_dim(name: str, dim: Any, x: Array) -> int:
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(dim).__name__}")
    if not -len(x.shape) <= dim < len(x.shape):
        raise ValueError(f"{name} is {dim}, but x has {len(x.shape)} dimensions")
    return int(dim) % len(x.shape)
