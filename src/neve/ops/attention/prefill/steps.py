"""The prefill kernel's launch. Needs no framework."""

from typing import Any

from neve.ops.attention.call import Constants, Inputs
from neve.ops.attention.features import check_served, shared_arguments
from neve.ops.attention.kernels import PREFILL_ATTENTION, PREFILL_DIMS
from neve.runtime.arrays import Array
from neve.runtime.exports import read_facts
from neve.runtime.steps import Steps

SERVES = frozenset((
    "dense", "ragged", "paged", "latent", "kv_offsets", "page_table", "page_offsets", "q_rope", "rope_cache",
    "mask", "tree_mask", "packed_mask", "mask_offsets", "alibi_slopes", "rope_theta", "rope_scale",
    "k_scales", "v_scales", "k_scale", "v_scale", "k_block_scales", "v_block_scales",
))  # fmt: skip
# Room for the partial results of split-KV. The kernel splits no further than this allows.
_SLOTS_PER_SM = 3


def prefill_variant(x: Inputs[Array]) -> dict[str, Any]:
    qk_width, v_width = x.q.shape[-1] + (0 if x.q_rope is None else x.q_rope.shape[-1]), x.out_shape()[-1]
    qk_dim, v_dim = next((qk, v) for qk, v in PREFILL_DIMS if qk >= qk_width and v >= v_width)
    return {"dtype": x.q.dtype, "qk_dim": qk_dim, "v_dim": v_dim}


def add_prefill(
    x: Inputs[Array], c: Constants, out: Array, lse: Array | None, steps: Steps,
    *, fewest_queries: int = 1, softmax_stats: Array | None = None,
) -> None:  # fmt: skip
    """It writes the rows of the requests that have at least so many queries."""
    check_served("attention", x, c, SERVES)
    variant, sm_count = prefill_variant(x), steps.gpu.sm_count
    (facts,) = read_facts(PREFILL_ATTENTION, steps.gpu, **variant)
    list_bytes = facts["list_bytes"] + facts["band_bytes"] * max(x.requests(), facts["most_bands_of_few_requests"])
    slots = 0 if c.batch_invariant else _SLOTS_PER_SM * sm_count
    steps.launch(
        PREFILL_ATTENTION, variant, **shared_arguments(x, c), k=x.k, v=x.v,
        # Ragged keys are pages of one key, listed in order. A call has one kind of mask at most.
        page_offsets=x.kv_offsets or x.page_offsets, mask=x.mask or x.tree_mask or x.packed_mask,
        mask_offsets=x.mask_offsets, alibi_slopes=x.alibi_slopes, q_tail=x.q_rope, k_tail=x.rope_cache,
        k_block_scales=x.k_block_scales, v_block_scales=x.v_block_scales, out=out, lse=lse,
        work_list=steps.empty((list_bytes,), "uint8"), partials=steps.empty((slots * facts["slot_bytes"],), "uint8"),
        softmax_stats=softmax_stats, rope_theta=c.rope_theta, rope_scale=c.rope_scale, fewest_queries=fewest_queries,
        blocks=sm_count,
    )  # fmt: skip
