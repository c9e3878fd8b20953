"""The grouped kernel's launch, for every operator that is made of it."""

from typing import NamedTuple

from neve.build.errors import UnsupportedError
from neve.ops.gemm.forms import BLOCK, bring_to_forms, choose_forms, may_skip_swap, operand_arguments
from neve.ops.gemm.grouped import tiling
from neve.ops.gemm.kernels import GROUPED_LINEAR
from neve.ops.gemm.scaled import grouped as scaled
from neve.ops.quant.encoded import Encoded
from neve.ops.quant.result import Result
from neve.ops.rows.activation import KINDS, Activation, launch_activation
from neve.runtime.arrays import Array
from neve.runtime.steps import Steps

# In the order of `Gating` in schedule.cuh, which a test compares.
GATINGS = ("none", "halves", "interleaved")
_MOST_COPIED_BYTES = 2**36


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


def launch_grouped_linear(
    x: Encoded[Array], w: Encoded[Array], bias: Array | None, out: Array, segments: Segments, epilogue: Epilogue,
    steps: Steps, *, is_second: bool = False, batch_invariant: bool = True,
) -> None:  # fmt: skip
    """`is_second` says that an earlier GEMM of this call, with the same segments, has made x.

    Without `batch_invariant` the epilogue must neither scatter, accumulate nor have a factor.
    """
    if not batch_invariant and _try_scaled(x, w, bias, out, segments, epilogue, steps):
        return
    forms, (matrices, features, _) = choose_forms(x, w, out.dtype, GROUPED_LINEAR, steps.gpu), w.data.shape
    gating = GATINGS[epilogue.gating]
    # Each half of an unswapped tile must lie under one of the weights' scales.
    halves_fit = not w.has_block_scales or gating == "none" or (gating == "halves" and features // 2 % BLOCK == 0)
    count = matrices if segments.offsets is None else segments.offsets.shape[0] - 1
    needs = tiling.Needs(
        gating != "none", epilogue.accumulates, segments.offsets is None, halves_fit and may_skip_swap(forms, w, out)
    )
    shape = tiling.Shape(out.shape[0], count, features, w.width)
    tile, half_rows, paired, blocks = tiling.choose_tiling(shape, needs, forms.variant, steps.gpu)
    earlier_steps = len(steps.steps)
    x, w = bring_to_forms(forms, x, w, steps)
    if segments.slots_per_token or is_second or not steps.gpu.tier.wgmma:
        x = x._replace(data=_within_reach(x.data, steps))
    operands = operand_arguments(x, w, steps)
    awaits_only_x = is_second and len(steps.steps) == earlier_steps
    steps.launch(
        GROUPED_LINEAR, forms.variant._asdict(), **operands, bias=bias, out=out, **segments._asdict(),
        **epilogue._asdict(), tile_features=tile.features, tile_tokens=tile.tokens, tile_depth=tile.depth,
        swap_ab=tile.swap_ab, half_rows=half_rows, paired=paired, blocks=blocks, awaits_only_x=awaits_only_x,
    )  # fmt: skip


def _try_scaled(
    x: Encoded[Array], w: Encoded[Array], bias: Array | None, out: Array, segments: Segments, epilogue: Epilogue,
    steps: Steps,
) -> bool:  # fmt: skip
    """torch's product serves segments that are the matrices in order, and rounds its sums before an activation."""
    offsets, gating = segments.offsets, GATINGS[epilogue.gating]
    if offsets is None or segments.lens or segments.weight_ids or not scaled.serves(x, w, out, steps.gpu):
        return False
    sums = out if gating == "none" else steps.empty((out.shape[0], w.data.shape[1]), out.dtype)
    scaled.launch_scaled_grouped_gemm(
        x, w, bias, sums, offsets, segments.order, segments.slots_per_token, epilogue.clears, steps
    )
    if sums is not out:
        kind, limit = KINDS[epilogue.activation], epilogue.limit or None
        launch_activation(Activation(Result(out), sums, kind, True, gating == "interleaved", limit), steps)
    return True


def _within_reach(x: Array, steps: Steps) -> Array:
    """Where the kernel copies x's rows itself, it keeps their places in 32 bits that count pieces of 16 bytes."""
    if x.size * x.itemsize >= _MOST_COPIED_BYTES:
        raise UnsupportedError(f"x has {x.size * x.itemsize} bytes; here a GPU takes fewer than 2^36")
    return x if (x.shape[0] - 1) * x.strides[0] * x.itemsize < _MOST_COPIED_BYTES else steps.copied(x)
