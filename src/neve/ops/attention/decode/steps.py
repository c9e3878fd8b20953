"""The decode kernel's launch. Needs no framework."""

from typing import Any, NamedTuple

from neve.build.tiers import HOPPER_TIER
from neve.ops.attention.call import Constants, Inputs
from neve.ops.attention.features import shared_arguments, unserved_features
from neve.ops.attention.kernels import DECODE_DIMS, PAGED_ATTENTION
from neve.runtime.arrays import Array
from neve.runtime.exports import read_facts
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

SERVES = frozenset(("paged", "page_table", "page_offsets", "tree_mask", "k_scales", "v_scales", "k_scale", "v_scale"))
_CLUSTER_GROUP, _CLUSTER_WIDTH = 8, 128
# More clusters would not all be on an H100 at once. With more keys, eight SMs read a head slower than all of them do.
# The decode kernel has less to merge for under four heads, and so wins from half as many.
_MOST_CLUSTERS, _MOST_CLUSTER_KEYS = 24, 4096


class Grid(NamedTuple):
    blocks: int
    log_heads_per_step: int
    log_team_blocks: int


def serves(x: Inputs[Array], c: Constants) -> bool:
    return not unserved_features(x, c, SERVES) and max(x.q.shape[-1], x.v.shape[-1]) <= DECODE_DIMS[-1]


def most_invariant_queries(x: Inputs[Array], gpu: Gpu) -> int:
    """The most queries of a request whose keys it splits the same way in every batch."""
    (facts,) = read_facts(PAGED_ATTENTION, gpu, **_variant(x))
    return max(1, min(facts["invariant_split_queries"], facts["piece_rows"] // (x.q.shape[1] // x.k.shape[2])))


def choose_grid(requests: int, kv_heads: int, sm_count: int, batch_invariant: bool) -> Grid:
    """Goes by shapes alone: the lengths stay on the device, and the page table's width says nothing of them."""
    if batch_invariant:
        return Grid(sm_count, 0, 0)
    # Neighbouring heads are read together, by a block and by its team: 1 KB runs are 3% faster on an H100 than
    # 256-byte ones. But more heads to a block mean more partial results, which the smallest batches feel.
    log_neighbours = (kv_heads & -kv_heads).bit_length() - 1
    log_heads = min(log_neighbours, 1 if requests * kv_heads <= 16 else 2)
    log_team = min(log_neighbours - log_heads, 2, sm_count.bit_length() - 1)
    return Grid(sm_count >> log_team << log_team, log_heads, log_team)


def takes_clusters(x: Inputs[Array], c: Constants, gpu: Gpu) -> bool:
    """Whether the cluster kernel serves the call, and is faster at any lengths that the page table has room for."""
    has_room = gpu.tier.clusters and gpu.tier.shared_bytes >= HOPPER_TIER.shared_bytes
    if not has_room or x.q_offsets or x.tree_mask or c.batch_invariant or x.k.dtype != x.q.dtype:
        return False
    assert x.page_table is not None
    (requests, heads, _), (_, page_size, kv_heads, _) = x.q.shape, x.k.shape
    fits = heads <= _CLUSTER_GROUP * kv_heads and _variant(x)["head_dim"] <= _CLUSTER_WIDTH
    keys = min(x.page_table.shape[-1] * page_size, c.left + 1)
    clusters = requests * kv_heads
    return fits and clusters <= _MOST_CLUSTERS and keys <= _MOST_CLUSTER_KEYS // (1 if clusters >= 4 else 2)


def launch_decode(
    x: Inputs[Array], c: Constants, out: Array, lse: Array | None, most_queries: int, steps: Steps
) -> None:
    """It writes the rows of the requests that have at most so many queries."""
    (tokens, heads, _), kv_heads, requests, variant = x.q.shape, x.k.shape[2], x.requests(), _variant(x)
    (facts,) = read_facts(PAGED_ATTENTION, steps.gpu, **variant)
    grid = choose_grid(requests, kv_heads, steps.gpu.sm_count, c.batch_invariant)
    if c.batch_invariant:
        split_rows = min(tokens, requests * facts["invariant_split_queries"]) * heads
        partial_rows, tasks = facts["invariant_pieces"] * split_rows, requests * kv_heads
    else:
        partial_rows, tasks = 2 * grid.blocks * min(tokens * heads, facts["piece_rows"]), grid.blocks
    scratch: dict[str, Array | None] = dict.fromkeys(("partials", "merge_tasks", "segment_sums"))
    if not takes_clusters(x, c, steps.gpu):
        scratch["partials"] = steps.empty((partial_rows, facts["partial_row_words"]), "float32")
        scratch["merge_tasks"] = steps.empty((tasks, facts["merge_task_words"]), "int32")
        scratch["segment_sums"] = steps.empty((grid.blocks, facts["segment_words"]), "float32")
    steps.launch(
        PAGED_ATTENTION, variant, **shared_arguments(x, c), **grid._asdict(), k_cache=x.k, v_cache=x.v,
        page_offsets=x.page_offsets, tree_mask=x.tree_mask, out=out, lse=lse, most_queries=most_queries, **scratch,
    )  # fmt: skip


def _variant(x: Inputs[Array]) -> dict[str, Any]:
    head_dim = next(width for width in DECODE_DIMS if width >= max(x.q.shape[-1], x.v.shape[-1]))
    return {"dtype": x.q.dtype, "cache_dtype": x.k.dtype, "head_dim": head_dim}
