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
# With a shorter K, TMA would be slow to fill the smallest tile's deep stages with zeros.
_LEAST_DEPTH_OF_SMALLEST = 256


class GroupedTiling(NamedTuple):
    tile: Tile
    part_rows: int
    """The features that each of a tile's two parts is given."""
    paired: bool
    """Whether two blocks form a cluster, and share the weights by TMA multicast."""
    blocks: int


def choose_tiling(
    rows: int, segments: int, features: int, depth: int, gated: bool, variant: Variant, gpu: Gpu
) -> GroupedTiling:
    """Assumes that rows fall to segments at random. If `gated`, a tile's two parts are a gate's rows and its up's."""
    segments = max(segments, 1)
    active = max(min(round(segments * (1 - (1 - 1 / segments) ** rows)) + rows // segments, rows, segments), 1)
    if rows <= 16:  # A token's top-k experts are distinct, so take one row for each expert.
        active = min(rows, segments)
    mean = rows / active
    longest = min(mean + 2.5 * math.sqrt(mean), rows)
    tiles = sorted(tiles_of(GROUPED_LINEAR, variant, gpu), key=lambda tile: tile.tokens)
    smallest, second, *_ = tiles
    # Only 16-bit weights are short of L2's bandwidth, which a pair spares.
    may_pair = gpu.tier.clusters and gpu.tier.tma and variant.w_bits == 16
    paired = may_pair and longest > second.tokens and features > second.features
    usable = [tile for tile in tiles if tile.features > second.features or not paired]
    tile = next((tile for tile in usable if longest <= tile.tokens << paired), tiles[-1])
    # With so few features, only the tokens can be spread over the SMs.
    if features <= smallest.features and tile.tokens > second.tokens:
        tile = second
    if depth < _LEAST_DEPTH_OF_SMALLEST and tile is smallest:
        tile = second

    # Narrower tiles give every SM some of the weights to read.
    down, per_part = active * math.ceil(longest / (tile.tokens << paired)), ceil_div(features, 2)
    clusters, part_rows = max(gpu.sm_count >> paired, 1), tile.features // 2
    if (rounds := ceil_div(down * ceil_div(per_part, part_rows), clusters)) <= _FEW_ROUNDS:
        part_rows = 8 * ceil_div(per_part, 8 * (rounds * clusters // down))
    across = ceil_div(per_part, part_rows) if gated else ceil_div(features, 2 * part_rows)
    most_turns = (min(rows, segments) + rows // tile.tokens) * across
    return GroupedTiling(tile, part_rows, paired, min(most_turns, clusters * tile.resident) << paired)
