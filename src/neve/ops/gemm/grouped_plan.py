"""Chooses a grouped product's tile. The segments' sizes are on the device, so it goes by what they are likely to be."""

import math
from typing import NamedTuple

from neve.ops.gemm.plan import Tile, Variant
from neve.runtime.card import Card
from neve.runtime.rules import ceil_div


class GroupedTiling(NamedTuple):
    """The kernel's last arguments."""

    tile: int
    """Its place in `tiles`."""
    part_rows: int
    paired: bool
    blocks: int


# Past so many tiles for each SM, a last round that leaves some idle costs less than narrower tiles would.
_FEW_ROUNDS = 3
_DEEP_STAGE = 256  # The first tile's, which TMA would be slow to fill up with zeros.


def tiles(variant: Variant, hopper: bool) -> list[Tile]:
    """As in grouped_linear.cu."""
    small = [Tile(128, 16), Tile(128, 32)]
    if not hopper:
        return [*small, Tile(128, 64)]
    if variant.x_bits == 16:
        most = {16: 144, 8: 96, 4: 128}[variant.w_bits]
    elif variant.w_type == "int8":
        most = 80 if variant.scale_span else 128
    else:
        most = 96 if variant.scale_span else 112
    return [*small, Tile(256, 64), Tile(256, most)]


def choose_tiling(
    rows: int, segments: int, features: int, depth: int, gated: bool, variant: Variant, card: Card
) -> GroupedTiling:
    """As if each row fell to a segment at random. If `gated`, a tile's two parts are a gate's rows and its up's."""
    segments = max(segments, 1)
    active = max(min(round(segments * (1 - (1 - 1 / segments) ** rows)) + rows // segments, rows, segments), 1)
    if rows <= 16:  # A token's choices differ.
        active = min(rows, segments)
    mean = rows / active
    longest = min(mean + 2.5 * math.sqrt(mean), rows)
    own = tiles(variant, card.hopper)
    # Only 16-bit weights are short of L2's bandwidth, which a pair spares.
    paired = card.hopper and variant.w_bits == 16 and longest > own[1].tokens and features > own[1].features
    fits = [longest <= tile.tokens << paired and (tile.features == 256 or not paired) for tile in own]
    index = [*fits[:-1], True].index(True)
    if features <= own[0].features:  # Only the tokens can be spread over the SMs.
        index = min(index, 1)
    if depth < _DEEP_STAGE:
        index = max(index, 1)
    tile = own[index]

    # Narrower tiles give every SM some of the weights to read.
    down, per_part = active * math.ceil(longest / (tile.tokens << paired)), ceil_div(features, 2)
    teams, part_rows = max(card.sm_count >> paired, 1), tile.features // 2
    if (rounds := ceil_div(down * ceil_div(per_part, part_rows), teams)) <= _FEW_ROUNDS:
        part_rows = 8 * ceil_div(per_part, 8 * (rounds * teams // down))
    across = ceil_div(per_part, part_rows) if gated else ceil_div(features, 2 * part_rows)
    most_turns = (min(rows, segments) + rows // tile.tokens) * across
    resident = 2 if card.hopper and tile.features == 128 and (index > 0 or variant.w_bits < 16) else 1
    return GroupedTiling(index, part_rows, paired, min(most_turns, teams * resident) << paired)
