"""Decides whether a product is streamed, and cuts it into blocks. stream.cuh has the design.

An SM holds a block of the running kernel and one of the next. If it got two of one kernel, that would take a third
longer. So kernels take turns at two places: the first has over half of an SM's registers, and the second the rest.
"""

import enum
from typing import Any, NamedTuple

from neve.build.kernel import Kernel
from neve.ops.gemm.forms import Forms, choose_forms, weight_arguments, weight_in_form
from neve.ops.quant.encoded import PLAIN, Encoded
from neve.runtime.arrays import Array, ceil_div, round_up
from neve.runtime.exports import read_facts
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

MOST_TOKENS = 16
# More tokens take so much shared memory and so many registers that their blocks have an SM to themselves.
_FEW_TOKENS = 4
# Every block stages all of x, which takes 2.5 us at the first size. The dense kernel shares that work out by split-K,
# but is slower to start and to widen a large weight.
_MOST_STAGED_BYTES, _MOST_STAGED_BYTES_IF_AHEAD = 72 << 10, 132 << 10
# L2 must hold these until the previous kernel has ended.
_PREFETCHED_BYTES = 12 << 20
# Blocks take equal parts of the shared memory, so that each fits where another was.
_LEAST_SHARED_BYTES = 94 << 10
# In the second place, the block of a weight this large takes over half, in case the first place is not taken.
_LARGE_WEIGHT_BYTES, _OVER_HALF_SHARED_BYTES = 20 << 20, 115 << 10
_CLUSTERS = (2, 4, 8)


class Place(enum.Enum):
    """A block's teams, its warps with the spare ones, and each team's stages."""

    FIRST = (4, 24, 2)
    SECOND = (3, 16, 3)
    BEFORE_ATTENTION = (2, 12, 4)
    """A second place that leaves room for a block of decoding's attention."""


class _Facts(NamedTuple):
    """What problem.cuh lists of a variant."""

    team_consumers: int
    strip_pairs: int
    chunk_bytes: int
    step_columns: int
    fixed_bytes: int
    stage_bytes: int
    padding_bytes: int
    sums_bytes: int


class Streamed(NamedTuple):
    """A kernel's variant for some weight, and how that is cut into tiles."""

    kernel: Kernel
    forms: Forms
    gpu: Gpu
    facts: _Facts
    place: Place
    most_strips: int
    """Those that a block can have of each of its matrices."""
    products: int
    tiles: int
    """Those of each product."""
    blocks: int

    def in_clusters(self, heads: int, pairs: int, tokens: int) -> "Streamed | None":
        """Gives a cluster to each head of so many pairs. A warp must hold all of a block's pairs of a token."""
        unit, largest = self.facts.strip_pairs, min(32, self.most_strips * self.facts.strip_pairs)
        sizes = [size for size in _CLUSTERS if pairs % (size * unit) == 0 and pairs <= size * largest]
        if not sizes:
            return None
        # Only twos are sure to find an SM for each block, which those of many tokens need.
        fitting = (size for size in sizes if heads * size <= self.gpu.sm_count and tokens <= _FEW_TOKENS)
        tiles = heads * max(fitting, default=sizes[0])
        return self._replace(tiles=tiles, blocks=tiles)

    def arguments(self, w: Encoded[Array], steps: Steps) -> dict[str, Any]:
        """What every launcher takes of the weight and the plan."""
        teams, warps, stages = self.place.value
        is_large = w.data.ndim == 2 and w.data.size * w.data.itemsize > _LARGE_WEIGHT_BYTES
        least = _OVER_HALF_SHARED_BYTES if self.place is Place.SECOND and is_large else _LEAST_SHARED_BYTES
        return {
            **weight_arguments(weight_in_form(self.forms, w, steps), steps),
            "products": self.products, "tiles": self.tiles, "blocks": self.blocks,
            "teams": teams, "warps": warps, "stages": stages, "least_shared_bytes": least,
            "steps_ahead": ceil_div(_PREFETCHED_BYTES, self.gpu.sm_count * teams * self.facts.stage_bytes),
        }  # fmt: skip

    def launch(self, steps: Steps, **arguments: Any) -> None:
        steps.launch(self.kernel, self.forms.variant._asdict(), **arguments)


def plan_stream(
    kernel: Kernel, x: Encoded[Array], w: Encoded[Array], gpu: Gpu, place: Place, *, tokens: int = 1, matrices: int = 1,
    products: int = 1, gap: int = 1, may_part_tokens: bool = False,
) -> Streamed | None:  # fmt: skip
    """None if the kernel does not read these formats and sizes, or the dense one is faster.

    A block stages a row of x for each token and matrix. So many `products` of this size share the GPU, and the two
    rows of a pair lie `gap` apart.
    """
    if not 0 < tokens * matrices <= MOST_TOKENS or not (forms := _forms_if_read(kernel, x, w, gpu)):
        return None
    facts = _Facts(**read_facts(kernel, gpu, **forms.variant._asdict())[0])
    if w.width * forms.variant.w_bits % (8 * facts.chunk_bytes) != 0 or (gap > 1 and gap % facts.strip_pairs != 0):
        return None
    strips = ceil_div(w.data.shape[-2], 2 * facts.strip_pairs)
    if may_part_tokens and tokens * strips <= gpu.sm_count:
        tokens, products = 1, tokens
    place = place if tokens <= _FEW_TOKENS else Place.FIRST
    teams, _, stages = place.value

    # This follows `Problem`.
    staged = tokens * matrices * (2 * round_up(w.width, facts.step_columns) + facts.padding_bytes)
    room = gpu.tier.shared_bytes - facts.fixed_bytes - teams * stages * facts.stage_bytes - staged
    most_strips = (room // (tokens * facts.team_consumers * facts.sums_bytes) - teams + 1) // matrices
    is_ahead = tokens <= _FEW_TOKENS or (w.code != PLAIN and strips > gpu.sm_count)
    if staged > (_MOST_STAGED_BYTES_IF_AHEAD if is_ahead else _MOST_STAGED_BYTES) or most_strips < 1:
        return None
    wave = max(gpu.sm_count // products, 1)
    tiles = min(round_up(ceil_div(strips, most_strips), wave), strips)
    if tiles > wave and tokens > _FEW_TOKENS:
        return None
    tiles, blocks = spread(strips, tiles, products, place, gpu)
    return Streamed(kernel, forms, gpu, facts, place, most_strips, products, tiles, blocks)


def spread(strips: int, tiles: int, products: int, place: Place, gpu: Gpu) -> tuple[int, int]:
    """The tiles and the blocks. An SM that is empty, or soon becomes so, would get two blocks of the next kernel."""
    if not gpu.sm_count * 3 // 4 < products * tiles <= gpu.sm_count:
        return tiles, products * tiles
    equal = ceil_div(strips, ceil_div(strips, tiles)) if place is Place.FIRST else tiles
    return equal, min(gpu.sm_count, 2 * products * equal)


def _forms_if_read(kernel: Kernel, x: Encoded[Array], w: Encoded[Array], gpu: Gpu) -> Forms | None:
    if not gpu.tier.wgmma or x.code != PLAIN:
        return None
    forms = choose_forms(x, w, x.data.dtype, kernel, gpu)
    is_read = w.code == PLAIN or (forms.reads_weights and (forms.variant.w_bits > 4 or w.packing != 0))
    return forms if is_read and forms.variant._asdict() in kernel.variants else None
