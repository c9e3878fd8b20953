"""The grouped kernel's launch, for every operator that is made of it."""

from typing import NamedTuple

from neve.ops.gemm.forms import bring_to_forms, choose_forms, operand_arguments
from neve.ops.gemm.grouped import tiling
from neve.ops.gemm.kernels import GROUPED_LINEAR
from neve.ops.quant.encoded import Encoded
from neve.runtime.arrays import Array
from neve.runtime.steps import Steps

# In the order of `Gating` in schedule.cuh, which a test compares.
GATINGS = ("none", "halves", "interleaved")


class Segments(NamedTuple):
    """Says which rows share a weight. Without offsets, each row is a segment."""

    offsets: Array | None = None
    lens: Array | None = None
    weight_ids: Array | None = None
    order: Array | None = None
    slots_per_token: int = 0
    """If not 0, row i is gathered from `x[order[i] // slots_per_token]`."""


class Epilogue(NamedTuple):
    scatters: bool = False
    """Row i goes to `out[order[i]]`."""
    accumulates: bool = False
    clears: bool = False
    """Rows that no segment owns become zeros."""
    gating: int = 0
    activation: int = 0
    limit: float = 0.0
    factor: float = 1.0


def add_grouped_linear(
    x: Encoded[Array], w: Encoded[Array], bias: Array | None, out: Array, segments: Segments, epilogue: Epilogue,
    steps: Steps,
) -> None:  # fmt: skip
    forms, (matrices, features, _) = choose_forms(x, w, out.dtype), w.data.shape
    count = matrices if segments.offsets is None else segments.offsets.shape[0] - 1
    chosen = tiling.choose_tiling(
        out.shape[0], count, features, w.width, epilogue.gating != 0, forms.variant, steps.gpu
    )
    steps.launch(
        GROUPED_LINEAR, forms.variant._asdict(), **operand_arguments(*bring_to_forms(forms, x, w, steps), steps),
        bias=bias, out=out, **segments._asdict(), **epilogue._asdict(), tile_features=chosen.tile.features,
        tile_tokens=chosen.tile.tokens, part_rows=chosen.part_rows, paired=chosen.paired, blocks=chosen.blocks,
    )  # fmt: skip
