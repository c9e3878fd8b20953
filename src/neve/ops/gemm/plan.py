"""Chooses a product's tile from its shape and the card, by a model of its time. Needs no framework."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from neve.ops.gemm.rules import PLAIN
from neve.ops.quant.formats import INT4, INT8
from neve.runtime.card import Card
from neve.runtime.rules import ceil_div, round_up


class Variant(NamedTuple):
    x_type: str
    w_type: str
    scale_span: int

    @property
    def x_bits(self) -> int:
        return _bits(self.x_type)

    @property
    def w_bits(self) -> int:
        return _bits(self.w_type)


class Shape(NamedTuple):
    matrices: int
    tokens: int
    features: int
    depth: int


class Tile(NamedTuple):
    features: int
    tokens: int
    upright: bool = False


class Tiling(NamedTuple):
    """The kernel's last arguments."""

    tile: int
    """Its place in `tiles`."""
    features: int
    """As many as each tile is given."""
    splits: int
    shares_columns: bool = False
    """With a neighbour's tile, so that each fetches half of them. An upright tile's columns are features."""
    shares_rows: bool = False

    @property
    def team(self) -> int:
        return self.splits << self.shares_columns << self.shares_rows


_SPLIT_UNIT = 256
_LARGEST_CLUSTER = 8
_SHARED_BYTES = {True: 226 << 10, False: 99 << 10}

# In microseconds, fitted on an H100 to 616 products of 16 to 4,096 tokens. On 318 others, with weights of other sizes,
# its choice is 2% slower than the best on average, over 15% slower for six, and 30% at worst.
_FIXED = 1.9
_DRAM_BYTE, _L2_BYTE = 4.4e-5, 2.06e-5  # For one SM's share of the rate.
_LATENCY = 0.61
_ZEROED_BYTE = 4.55e-5  # TMA is slow to fill the part of a box that lies past the last token.
_BYTE_PRODUCT, _WIDENED_WEIGHT, _COLUMN_SCALE = 1.2e-7, 9e-6, 1.32e-7
_BLOCK_OF_K = 0.178
_UPRIGHT_TILE, _TURNED_SUM, _LONE_BLOCK = 0.256, 4.21e-5, 0.504  # To write a tile. A second block hides the last.
_ADDED_SUM, _ADDED_SPLIT = 1.17e-4, 0.0788
_CROWDING = 1.21  # Large clusters share SMs while others stay idle.
_SECOND_KERNEL = 2.0


def _bits(type_name: str) -> int:
    return 16 if type_name.endswith("16") else 4 if type_name.endswith("4") else 8


def fewest_tokens_for_cublas(x_code: int, w_code: int, native: bool, card: Card) -> float:
    """From which cuBLAS is faster, with any quantised side dequantised first."""
    if w_code == PLAIN:
        return 129 if card.hopper else 33
    if x_code == PLAIN or (native and w_code != INT8 and not card.multiplies_fp8):
        return 256 if not card.hopper else 4096 if w_code == INT4 else 1536
    return math.inf


@functools.lru_cache(4096)
def choose_tiling(shape: Shape, variant: Variant, card: Card, upright: bool, batch_invariant: bool) -> Tiling:
    """`upright` is whether the call allows such tiles."""
    tilings = list(candidates(shape, variant, card, upright))
    if batch_invariant:
        splits = _invariant_splits(shape, variant, card)
        tilings = [tiling for tiling in tilings if tiling.splits == splits]
    return min(tilings, key=functools.partial(_microseconds, shape, variant, card))


def _invariant_splits(shape: Shape, variant: Variant, card: Card) -> int:
    """Nothing else changes the order of summation. Splits slow large batches, so they must pay well in small ones."""
    if not card.hopper:  # There they would take scratch in proportion to the batch.
        return 1
    few = shape._replace(matrices=1, tokens=16)
    tilings = candidates(few, variant, card, False)
    return min(tilings, key=lambda tiling: _microseconds(few, variant, card, tiling) * tiling.splits**0.3).splits


def tiles(variant: Variant, hopper: bool) -> list[Tile]:
    """As in linear.cu."""
    small = [Tile(64, 16), Tile(128, 16), Tile(128, 32), Tile(64, 64), Tile(128, 64)]
    if not hopper:
        return small + [Tile(128, 128)] * (variant == ("int8", "int8", 0))
    if variant.x_bits == 8:
        swapped = [Tile(128, 96)] * (variant.scale_span == 0) + [Tile(128, 128)]
        return small + swapped + [Tile(features, 128, True) for features in (96, 128, 160, 192, 256)]
    return small + [Tile(128, tokens) for tokens in (96, 128, 160, 192, 256) if tokens <= 128 or variant.w_bits < 16]


def candidates(shape: Shape, variant: Variant, card: Card, upright: bool) -> Iterator[Tiling]:
    every = tiles(variant, card.hopper)
    enough = min((tile.tokens for tile in every if tile.tokens >= shape.tokens), default=shape.tokens)
    for index, tile in enumerate(every):
        sharings = (False, True) if card.hopper and tile.tokens > 64 else (False,)
        if tile.upright and upright and shape.tokens > 64:
            yield from (Tiling(index, tile.features, 1, *shares) for shares in itertools.product(sharings, sharings))
        if tile.upright or tile.tokens > enough:
            continue
        for shares_columns, splits in itertools.product(sharings, (1, 2) if tile.tokens > 128 else (1, 2, 4, 8)):
            tiling = Tiling(index, tile.features, splits, shares_columns)
            if splits <= ceil_div(shape.depth, _SPLIT_UNIT) and tiling.team <= _LARGEST_CLUSTER:
                yield _spread(shape, card, tile, tiling)


def usable_sms(card: Card, tiling: Tiling) -> int:
    """A cluster must lie within one group of SMs, and those are of uneven sizes."""
    if not card.hopper or tiling.team <= 2:
        return card.sm_count
    return max(card.sm_count * 10 // 11 if tiling.team == 4 else card.sm_count * 6 // 7, 8)


def _blocks(shape: Shape, tile: Tile, tiling: Tiling) -> int:
    down, across = ceil_div(shape.tokens, tile.tokens), ceil_div(shape.features, tiling.features)
    rows, columns = (down, across) if tile.upright else (across, down)
    patches = ceil_div(rows, 1 + tiling.shares_columns) * ceil_div(columns, 1 + tiling.shares_rows)
    return shape.matrices * patches * tiling.team


def _spread(shape: Shape, card: Card, tile: Tile, tiling: Tiling) -> Tiling:
    """With tiles as narrow as can be, without any SM getting one more."""
    room = round_up(_blocks(shape, tile, tiling), usable_sms(card, tiling))
    across = room // (shape.matrices * ceil_div(shape.tokens, tile.tokens) * tiling.team) << tiling.shares_columns
    return tiling._replace(features=8 * ceil_div(shape.features, 8 * across))


def _microseconds(shape: Shape, variant: Variant, card: Card, tiling: Tiling) -> float:
    tile, x_bytes, w_bytes = tiles(variant, card.hopper)[tiling.tile], variant.x_bits / 8, variant.w_bits / 8
    tokens, blocks = min(shape.tokens, tile.tokens), _blocks(shape, tile, tiling)
    depth = ceil_div(ceil_div(shape.depth, _SPLIT_UNIT), tiling.splits) * _SPLIT_UNIT
    resident = 2 if card.hopper and tile.features <= 128 and tile.tokens <= 64 else 1
    per_sm = ceil_div(blocks, usable_sms(card, tiling))
    blocks_of_k = ceil_div(per_sm, resident) * depth / 128  # That follow one another on an SM.

    shares_x = tiling.shares_rows if tile.upright else tiling.shares_columns
    shares_w = tile.upright and tiling.shares_columns
    fetched = tokens * x_bytes / (1 + shares_x) + tiling.features * w_bytes / (1 + shares_w)
    stored = shape.depth * (shape.tokens * x_bytes + shape.features * w_bytes) + 2 * shape.tokens * shape.features
    room = _SHARED_BYTES[card.hopper] // resident - tile.upright * 2 * tile.tokens * tile.features
    stages = room // (128 * (tile.tokens * x_bytes + tile.features * w_bytes))

    per_weight = tile.tokens * x_bytes * _BYTE_PRODUCT
    if w_bytes < x_bytes:
        per_weight += _WIDENED_WEIGHT
    elif variant.scale_span and not tile.upright:
        per_weight += tile.tokens * _COLUMN_SCALE
    zeroed = -shape.tokens % (tile.tokens >> shares_x) * (shape.tokens > tile.tokens or shares_x)
    crowding = _CROWDING if resident > 1 and tiling.splits > 2 else 1
    limits = (
        shape.matrices * stored * _DRAM_BYTE / card.sm_count,
        blocks * depth * fetched * _L2_BYTE / card.sm_count,
        blocks_of_k * 128 * zeroed * x_bytes * _ZEROED_BYTE * card.hopper,
        blocks_of_k / max(stages - 1, 1) * _LATENCY,
        per_sm * depth * tile.features * per_weight * crowding + blocks_of_k * _BLOCK_OF_K,
    )
    ending = _UPRIGHT_TILE if tile.upright else tokens * tiling.features * _TURNED_SUM + _LONE_BLOCK * (resident == 1)
    if tiling.splits > 1:
        ending += tokens * tiling.features * _ADDED_SUM + tiling.splits * _ADDED_SPLIT
    second_kernel = _SECOND_KERNEL * (tiling.splits > 1 and not card.hopper)
    # The limits overlap, though not wholly.
    return _FIXED + math.pow(sum(limit**4 for limit in limits), 0.25) + per_sm * ending + second_kernel
