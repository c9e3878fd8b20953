"""Decides whether a product is streamed, and cuts it into blocks. stream.cuh has the design."""

from typing import Any, NamedTuple

from neve.build.kernel import Kernel
from neve.ops.gemm.forms import Forms, choose_forms, weight_arguments, weight_in_form
from neve.ops.quant.encoded import PLAIN, Encoded
from neve.runtime.arrays import Array, ceil_div, round_up
from neve.runtime.exports import read_facts
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

MOST_TOKENS = 16
_MOST_STAGED_BYTES = 72 << 10
_PREFETCHED_BYTES = 16 << 20
_ALONE_BYTES = 115 << 10
_BESIDE_BYTES = 77 << 10
_STAGES = 8
_TEAMS = 4
_QKV_TEAMS = 2
_HEAD_SMS = 132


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
    tiles: int
    teams: int

    def arguments(self, w: Encoded[Array], steps: Steps, *, alone: bool = False) -> dict[str, Any]:
        """What every launcher takes of the weight and the plan."""
        ahead = ceil_div(_PREFETCHED_BYTES, self.gpu.sm_count * self.teams * self.facts.stage_bytes)
        return {
            **weight_arguments(weight_in_form(self.forms, w, steps), steps), "tiles": self.tiles, "teams": self.teams,
            "stages": min(_STAGES // self.teams, 4), "steps_ahead": ahead,
            "least_shared_bytes": _ALONE_BYTES if alone else _BESIDE_BYTES,
        }  # fmt: skip

    def launch(self, steps: Steps, **arguments: Any) -> None:
        steps.launch(self.kernel, self.forms.variant._asdict(), **arguments)


def plan_stream(
    kernel: Kernel, x: Encoded[Array], w: Encoded[Array], gpu: Gpu, *, tokens: int = 1, matrices: int = 1,
    products: int = 1, gap: int = 1, before_attention: bool = False,
) -> Streamed | None:  # fmt: skip
    """A block stages a row of x for each token and matrix. None if it cannot, or does not read these formats."""
    if gpu.tier.name != "hopper" or x.code != PLAIN or not 0 < tokens * matrices <= MOST_TOKENS:
        return None
    forms = choose_forms(x, w, x.data.dtype, kernel, gpu)
    is_read = w.code == PLAIN or (forms.reads_weights and (forms.variant.w_bits > 4 or w.packing != 0))
    if not is_read or forms.variant._asdict() not in kernel.variants:
        return None
    facts = _Facts(**read_facts(kernel, gpu, **forms.variant._asdict())[0])
    if w.width * forms.variant.w_bits % (8 * facts.chunk_bytes) != 0 or (gap > 1 and gap % facts.strip_pairs != 0):
        return None
    teams = _QKV_TEAMS if before_attention else _TEAMS
    staged = tokens * matrices * (2 * round_up(w.width, facts.step_columns) + facts.padding_bytes)
    # This follows `Problem`.
    room = gpu.tier.shared_bytes - facts.fixed_bytes - _STAGES * facts.stage_bytes - staged
    most_strips = (room // (tokens * facts.team_consumers * facts.sums_bytes) - teams + 1) // matrices
    if staged > _MOST_STAGED_BYTES or most_strips < 1:
        return None
    strips, wave = ceil_div(w.data.shape[-2], 2 * facts.strip_pairs), max(gpu.sm_count // products, 1)
    return Streamed(kernel, forms, gpu, facts, min(round_up(ceil_div(strips, most_strips), wave), strips), teams)
