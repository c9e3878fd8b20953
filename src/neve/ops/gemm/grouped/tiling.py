"""Chooses a grouped GEMM's tile. The segments' sizes are on the device, so it goes by what they are likely to be."""

import math
from typing import NamedTuple

from neve.ops.gemm.forms import Variant
from neve.ops.gemm.kernels import GROUPED_LINEAR
from neve.ops.gemm.tiles import Tile, tiles_of
from neve.runtime.arrays import ceil_div
from neve.runtime.gpu import Gpu

# Past so many tiles for each SM, a last round that leaves some idle costs less than narrower tiles would.
_FEW_ROUNDS = 3
# Up to this K, a tile's epilogue takes as long as its products.
_SHALLOW = 256
_FEW_TOKENS = 8


class Shape(NamedTuple):
    rows: int
    segments: int
    features: int
    depth: int


class Needs(NamedTuple):
    gated: bool
    """Whether a tile's two halves are a gate's rows and its up's."""
    accumulates: bool
    single_rows: bool
    """Whether each row is a segment."""
    may_skip_swap: bool


class GroupedTiling(NamedTuple):
    tile: Tile
    half_rows: int
    """The features that each of a tile's two halves is given."""
    paired: bool
    """Whether two blocks form a cluster, and share the weights by TMA multicast."""
    blocks: int


class _Load(NamedTuple):
    """How many segments have rows, and how many rows."""

    active: int
    mean: float
    longest: float


def choose_tiling(shape: Shape, needs: Needs, variant: Variant, gpu: Gpu) -> GroupedTiling:
    load = _Load(shape.rows, 1, 1) if needs.single_rows else _likely_load(shape)
    return _spread(shape, needs, load, *_choose_tile(shape, needs, load, variant, gpu), gpu)


def _likely_load(shape: Shape) -> _Load:
    """Assumes that rows fall to segments at random."""
    rows, segments = shape.rows, max(shape.segments, 1)
    active = max(min(round(segments * (1 - (1 - 1 / segments) ** rows)) + rows // segments, rows, segments), 1)
    if rows <= 16:  # A token's top-k experts are distinct, so take one row for each expert.
        active = min(rows, segments)
    mean = rows / active
    return _Load(active, mean, min(mean + 2.5 * math.sqrt(mean), rows))


def _choose_tile(shape: Shape, needs: Needs, load: _Load, variant: Variant, gpu: Gpu) -> tuple[Tile, bool]:
    every = sorted(tiles_of(GROUPED_LINEAR, variant, gpu), key=lambda tile: (tile.tokens, tile.depth, tile.features))
    tiles = [tile for tile in every if tile.swap_ab and tile.tokens > _FEW_TOKENS]
    smallest = tiles[0]
    second = tiles[1] if len(tiles) > 1 else smallest
    has_pairs, is_shallow = gpu.tier.multicast, shape.depth <= _SHALLOW
    unswapped = next((tile for tile in every if not tile.swap_ab), None)
    if unswapped and needs.may_skip_swap and load.longest > 64 and shape.features >= unswapped.features:
        return unswapped, has_pairs and load.mean > 160 and not is_shallow
    may_take_narrow = load.longest - 2 <= _FEW_TOKENS and not needs.accumulates
    if may_take_narrow and (narrow := _narrow_tile(shape, load, every, gpu)):
        return narrow, False

    # Of swapped tiles, only those of 16-bit weights are short of L2's bandwidth, which a pair spares.
    paired = has_pairs and variant.w_bits == 16 and load.longest > second.tokens and shape.features > second.features
    usable = [tile for tile in tiles if tile.features > second.features or not paired]
    tile = next((tile for tile in usable if load.longest - 2 <= tile.tokens << paired), tiles[-1])
    # With so few features, only the tokens can be spread over the SMs.
    if shape.features <= smallest.features and tile.tokens > second.tokens:
        tile = second
    # Its two blocks on an SM hide each other's epilogues, which is worth a second tile for half of the segments.
    if is_shallow and variant.w_bits == 8 and tile.tokens > second.tokens >= load.mean:
        tile = second
    # TMA would be slow to fill the smallest tile's deep stages with zeros.
    if shape.depth < _SHALLOW and tile is smallest and variant.w_bits > 4:
        tile = second
    return tile, paired


def _narrow_tile(shape: Shape, load: _Load, every: list[Tile], gpu: Gpu) -> Tile | None:
    """Half the features halve a warpgroup's way through K, but double the number of epilogues."""
    tiles = [tile for tile in every if tile.tokens == _FEW_TOKENS and tile.depth <= shape.depth]
    if not tiles:
        return None
    shallow, deep = tiles[0], tiles[-1]
    per_sm = load.active * ceil_div(shape.features, shallow.features) / gpu.sm_count
    # The deep one reads narrow weights in longer runs. Fewer of it fit an SM, which must not cost a second round.
    if deep.depth > shallow.depth and shape.depth >= 2 * deep.depth:
        return shallow if deep.resident < per_sm <= shallow.resident else deep
    return shallow if per_sm <= 8 else next((tile for tile in tiles if tile.features > shallow.features), None)


def _spread(shape: Shape, needs: Needs, load: _Load, tile: Tile, paired: bool, gpu: Gpu) -> GroupedTiling:
    """Narrower tiles give every SM some of the weights to read."""
    down, per_half = load.active * math.ceil(load.longest / (tile.tokens << paired)), ceil_div(shape.features, 2)
    clusters, half_rows = max(gpu.sm_count >> paired, 1), tile.features // 2
    if tile.swap_ab and (rounds := ceil_div(down * ceil_div(per_half, half_rows), clusters)) <= _FEW_ROUNDS:
        half_rows = 8 * ceil_div(per_half, 8 * (rounds * clusters // down))
    across = ceil_div(per_half, half_rows) if needs.gated else ceil_div(shape.features, 2 * half_rows)
    most_turns = (
        load.active if needs.single_rows else min(shape.rows, max(shape.segments, 1)) + shape.rows // tile.tokens
    ) * across
    return GroupedTiling(tile, half_rows, paired, min(most_turns, clusters * tile.resident) << paired)
