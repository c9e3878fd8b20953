"""Decides whether a product is streamed, and cuts it into blocks. stream.cuh has the design."""

from typing import Any, NamedTuple

from neve.build.kernel import Kernel
from neve.ops.gemm.forms import Forms, choose_forms, weight_arguments, weight_in_form
from neve.ops.quant.encoded import PLAIN, Encoded
from neve.runtime.arrays import VECTOR, Array, ceil_div, round_up
from neve.runtime.exports import read_facts
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

MOST_TOKENS = 16
# The three below are estimates from an H100's rates, and have not been tuned by measurement.
# Every block stages all of x, which takes about 2 us at this size. The dense kernel shares that work out by split-K.
_MOST_STAGED_BYTES = 132 << 10
# Every block also normalises all of x. Past so many values a launch of its own takes less time.
_MOST_NORMALIZED = 16384
# What memory delivers between a kernel's last prefetch and the first loads of the next. Other tiers have GPUs whose
# L2 holds less, and prefetch only what they are about to load.
_PREFETCHED_BYTES = {"hopper": 12 << 20}


class _Facts(NamedTuple):
    """What problem.cuh lists of a variant."""

    warps: int
    most_strips: int
    strip_pairs: int
    chunk_columns: int
    chunk_bytes: int
    fixed_bytes: int
    padding_bytes: int
    sums_bytes: int


class Streamed(NamedTuple):
    """A kernel's variant for some weight, and what a block of it can hold."""

    kernel: Kernel
    forms: Forms
    gpu: Gpu
    facts: _Facts
    folds_norm: bool
    most_pairs: int
    """The most pairs of rows that a block can have of each of its matrices."""

    def spread(self, w: Encoded[Array], products: int = 1) -> int:
        """A block's pairs of rows, if so many products share the GPU and every SM is to have as many blocks."""
        pairs, sms = ceil_div(w.data.shape[-2], 2), max(self.gpu.sm_count // products, 1)
        return ceil_div(pairs, round_up(ceil_div(pairs, self.most_pairs), sms))

    def arguments(self, w: Encoded[Array], block_pairs: int, steps: Steps, products: int = 1) -> dict[str, Any]:
        """What every launcher takes of the weight and the plan."""
        w = weight_in_form(self.forms, w, steps)
        blocks = min(products * ceil_div(w.data.shape[-2], 2 * block_pairs), self.gpu.sm_count)
        chunks_ahead = ceil_div(
            _PREFETCHED_BYTES.get(self.gpu.tier.name, 0), blocks * self.facts.warps * self.facts.chunk_bytes
        )
        return {**weight_arguments(w, steps), "block_pairs": block_pairs, "chunks_ahead": chunks_ahead}

    def launch(self, steps: Steps, **arguments: Any) -> None:
        steps.launch(self.kernel, self.forms.variant._asdict(), **arguments)


def plan_stream(
    kernel: Kernel, x: Encoded[Array], w: Encoded[Array], gpu: Gpu, *, tokens: int = 1, matrices: int = 1,
    has_norm: bool = False,
) -> Streamed | None:  # fmt: skip
    """A block stages a row of x for each token and matrix. None if it cannot, or does not read these formats."""
    if x.code != PLAIN or not 0 < tokens * matrices <= MOST_TOKENS or w.width % VECTOR != 0:
        return None
    forms = choose_forms(x, w, x.data.dtype, kernel, gpu)
    is_read = w.code == PLAIN or (forms.reads_weights and (forms.variant.w_bits > 4 or w.packing != 0))
    if not is_read or forms.variant._asdict() not in kernel.variants:
        return None
    facts = _Facts(**read_facts(kernel, gpu, **forms.variant._asdict())[0])
    row_bytes = 2 * round_up(w.width, facts.chunk_columns) + facts.padding_bytes
    staged, folds_norm = tokens * matrices * row_bytes, has_norm and tokens * w.width <= _MOST_NORMALIZED
    # This follows `Problem`. The norm's weight is one more row.
    room = gpu.tier.shared_bytes - facts.fixed_bytes - staged - folds_norm * row_bytes
    strips = min((room // (tokens * facts.sums_bytes) - facts.warps + 1) // 2, facts.most_strips) // matrices
    if staged > _MOST_STAGED_BYTES or strips < 1:
        return None
    return Streamed(kernel, forms, gpu, facts, folds_norm, strips * facts.strip_pairs)
