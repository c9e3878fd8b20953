"""Chooses a GEMM's tile, split-K and cluster from its shape and the GPU, by a model of its time."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from neve.ops.gemm.dense.costs import COSTS
from neve.ops.gemm.forms import BLOCK, Variant
from neve.ops.gemm.kernels import LINEAR
from neve.ops.gemm.tiles import Tile, tiles_of
from neve.runtime.arrays import ceil_div, round_up
from neve.runtime.gpu import Gpu

_SPLIT_UNIT = 256
_LARGEST_CLUSTER = 8
_MOST_SUMS_TO_RUN_ON = 128 * 192


class Shape(NamedTuple):
    """A batch of GEMMs, and their M, N and K."""

    matrices: int
    tokens: int
    features: int
    depth: int


class Tiling(NamedTuple):
    tile: Tile
    features: int
    """How many features each tile is given, which may be fewer than it has room for."""
    splits: int
    """Split-K, among the blocks of a cluster."""
    shares_columns: bool = False
    """Whether two tiles share their columns by TMA multicast. A swapped tile's columns are tokens."""
    shares_rows: bool = False
    pieces: int = 1
    """Stream-K: a block takes at least this fraction of a tile of the last round. With 1, none is cut."""

    @property
    def cluster(self) -> int:
        return self.splits << self.shares_columns << self.shares_rows


def round_tokens(tokens: int) -> int:
    """A search takes far longer than a launch, so near token counts share one.

    The tiles' tokens are multiples of 16, and past 48 of 32, so rounding adds none of those that would be chosen.
    """
    return tokens if tokens <= 16 else round_up(tokens, 16 if tokens <= 256 else 32)


def choose_tiling(shape: Shape, variant: Variant, gpu: Gpu, may_skip_swap: bool, batch_invariant: bool) -> Tiling:
    return _search(shape._replace(tokens=round_tokens(shape.tokens)), variant, gpu, may_skip_swap, batch_invariant)


@functools.lru_cache(16384)
def _search(shape: Shape, variant: Variant, gpu: Gpu, may_skip_swap: bool, batch_invariant: bool) -> Tiling:
    tilings = list(candidates(shape, variant, gpu, may_skip_swap))
    if batch_invariant:
        splits = _invariant_splits(shape, variant, gpu)
        tilings = [tiling for tiling in tilings if tiling.splits == splits and tiling.pieces == 1]
    return min(tilings, key=functools.partial(microseconds, shape, variant, gpu))


def _invariant_splits(shape: Shape, variant: Variant, gpu: Gpu) -> int:
    """Nothing else changes the order of summation. Splits slow large batches, so they must pay well in small ones."""
    few = shape._replace(matrices=1, tokens=16)
    tilings = (tiling for tiling in candidates(few, variant, gpu, False) if tiling.pieces == 1)
    return min(tilings, key=lambda tiling: microseconds(few, variant, gpu, tiling) * tiling.splits**0.3).splits


def candidates(shape: Shape, variant: Variant, gpu: Gpu, may_skip_swap: bool) -> Iterator[Tiling]:
    tiles = tiles_of(LINEAR, variant, gpu)
    enough = min((tile.tokens for tile in tiles if tile.tokens >= shape.tokens), default=shape.tokens)
    for tile in tiles:
        sharings = (False, True) if gpu.tier.multicast and tile.tokens > 64 else (False,)
        if not tile.swap_ab and may_skip_swap and shape.tokens > 64:
            yield from (Tiling(tile, tile.features, 1, *shares) for shares in itertools.product(sharings, sharings))
        if not tile.swap_ab or tile.tokens > enough:
            continue
        most_splits = min(tile.most_splits, ceil_div(shape.depth, _SPLIT_UNIT))
        for shares_columns, splits in itertools.product(sharings, (1, 2, 4, 8)):
            tiling = Tiling(tile, tile.features, splits, shares_columns)
            if splits <= most_splits and tiling.cluster <= _LARGEST_CLUSTER:
                yield _spread(shape, gpu, tiling)
        for shares_columns, pieces in itertools.product(sharings, (4, 16)):
            yield Tiling(tile, tile.features, 1, shares_columns, pieces=pieces)


def usable_sms(gpu: Gpu, tiling: Tiling) -> int:
    """A cluster must lie within one group of SMs, and those are of uneven sizes."""
    if not gpu.tier.clusters or tiling.cluster <= 2:
        return gpu.sm_count
    return max(gpu.sm_count * 10 // 11 if tiling.cluster == 4 else gpu.sm_count * 6 // 7, 8)


def most_blocks(gpu: Gpu, tiling: Tiling) -> int:
    return usable_sms(gpu, tiling) * tiling.tile.resident


def _blocks(shape: Shape, tiling: Tiling) -> int:
    down, across = ceil_div(shape.tokens, tiling.tile.tokens), ceil_div(shape.features, tiling.features)
    rows, columns = (across, down) if tiling.tile.swap_ab else (down, across)
    patches = ceil_div(rows, 1 + tiling.shares_columns) * ceil_div(columns, 1 + tiling.shares_rows)
    return shape.matrices * patches * tiling.cluster


def _spread(shape: Shape, gpu: Gpu, tiling: Tiling) -> Tiling:
    """Makes the tiles as narrow as they can be without any SM getting one more."""
    room = round_up(_blocks(shape, tiling), usable_sms(gpu, tiling))
    down = shape.matrices * ceil_div(shape.tokens, tiling.tile.tokens)
    across = room // (down * tiling.cluster) << tiling.shares_columns
    return tiling._replace(features=8 * ceil_div(shape.features, 8 * across))


class _Load(NamedTuple):
    """What a tiling asks of the busiest SM, in columns of K."""

    depth: float
    """Over all its blocks."""
    serial_depth: float
    """Of one block."""
    tiles: float
    pieces: int
    """How many there are in all, if any tile is cut."""


def _load(shape: Shape, gpu: Gpu, tiling: Tiling) -> _Load:
    """Follows `Schedule` in schedule.cuh."""
    blocks, sms, resident = _blocks(shape, tiling), usable_sms(gpu, tiling), tiling.tile.resident
    units, room = ceil_div(ceil_div(shape.depth, _SPLIT_UNIT), tiling.splits), sms * resident
    rounds, cut = divmod(blocks, room)
    share = max(ceil_div(cut * units, room), ceil_div(units, tiling.pieces)) if cut else 0
    sharers = ceil_div(cut * units, max(share, 1))
    last = ceil_div(sharers, sms)
    pieces = 0 if share in (0, units) else sharers + (cut if units % share else 0)
    tiles = rounds * resident + last * max(pieces / max(sharers, 1), 1)
    depth, serial_depth = rounds * resident * units + last * share, rounds * units + share
    return _Load(_SPLIT_UNIT * depth, _SPLIT_UNIT * serial_depth, tiles, pieces)


def microseconds(shape: Shape, variant: Variant, gpu: Gpu, tiling: Tiling) -> float:
    cost, tile, x_bytes, w_bytes = COSTS[gpu.tier.wgmma], tiling.tile, variant.x_bits / 8, variant.w_bits / 8
    tokens, load = min(shape.tokens, tile.tokens), _load(shape, gpu, tiling)
    blocks_of_k = load.serial_depth / BLOCK

    shares_x = tiling.shares_columns if tile.swap_ab else tiling.shares_rows
    shares_w = not tile.swap_ab and tiling.shares_columns
    x_fetched, w_fetched = tokens * x_bytes, tiling.features * w_bytes
    fetched = x_fetched / (1 + shares_x) + w_fetched / (1 + shares_w)
    stored = shape.depth * (shape.tokens * x_bytes + shape.features * w_bytes) + 2 * shape.tokens * shape.features
    zeroed = -shape.tokens % (tile.tokens >> shares_x) if shape.tokens > tile.tokens or shares_x else 0

    per_weight, per_block = tile.tokens * x_bytes * cost.byte_product, cost.block_of_k
    if w_bytes < x_bytes:
        per_weight += cost.dequantized_weight * (1 if w_bytes == 0.5 and x_bytes == 2 else cost.slow_dequantizing)
        per_block = cost.dequantized_block + cost.drained_block * (tile.features * tile.tokens > _MOST_SUMS_TO_RUN_ON)
    elif variant.scale_span and tile.swap_ab:
        per_weight += tile.tokens * cost.column_scale
    elif not tile.swap_ab:
        per_weight *= cost.unswapped_product
        per_block = cost.unswapped_scales * (variant.scale_span > 0)
    limits = (
        shape.matrices * stored * cost.dram_byte / gpu.sm_count,
        _blocks(shape, tiling) * shape.depth / tiling.splits * fetched * cost.l2_byte / gpu.sm_count,
        load.depth * (x_fetched + w_fetched) * cost.sm_byte,
        load.serial_depth * zeroed * x_bytes * cost.zeroed_byte,
        blocks_of_k / max(tile.stages * tile.depth // BLOCK - 1, 1) * cost.latency,
        load.depth * tile.features * per_weight + blocks_of_k * per_block,
    )
    sums, fixed = tokens * tiling.features, cost.late_start * (tile.resident == 1)
    epilogue = sums * (cost.swapped_sum if tile.swap_ab else cost.unswapped_sum) + cost.epilogue
    if tiling.splits > 1:
        epilogue += sums * cost.split_sum + tiling.splits * cost.split
    if load.pieces:
        fixed += cost.adding + load.pieces * sums * cost.piece_sum / gpu.sm_count
    # The limits overlap, though not wholly.
    return fixed + math.pow(sum(limit**cost.overlap for limit in limits), 1 / cost.overlap) + load.tiles * epilogue
