"""The cluster kernel's launch. Needs no framework."""

from neve.ops.attention.call import Constants, Inputs
from neve.ops.attention.features import shared_arguments, unserved_features
from neve.ops.attention.kernels import CLUSTER_ATTENTION, CLUSTER_DIMS
from neve.runtime.arrays import Array
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

SERVES = frozenset(("paged", "page_table", "page_offsets", "k_scales", "v_scales", "k_scale", "v_scale"))
_LARGEST_GROUP = 8
# More clusters would not all be on an H100 at once. With more keys, eight SMs read a head slower than all of them do.
_MOST_CLUSTERS, _MOST_KEYS = 24, 4096


def is_faster(x: Inputs[Array], c: Constants, gpu: Gpu) -> bool:
    """Whether it serves the call, and beats the decode kernel at any lengths that the page table has room for."""
    if gpu.tier.name != "hopper" or unserved_features(x, c, SERVES) or x.q_offsets or c.batch_invariant:
        return False
    assert x.page_table is not None
    (requests, heads, _), (_, page_size, kv_heads, _) = x.q.shape, x.k.shape
    fits = x.k.dtype == x.q.dtype and heads <= _LARGEST_GROUP * kv_heads and _width(x) <= CLUSTER_DIMS[-1]
    keys = min(x.page_table.shape[-1] * page_size, c.left + 1)
    return fits and requests * kv_heads <= _MOST_CLUSTERS and keys <= _MOST_KEYS


def add_cluster(x: Inputs[Array], c: Constants, out: Array, lse: Array | None, steps: Steps) -> None:
    variant = {"dtype": x.q.dtype, "head_dim": next(width for width in CLUSTER_DIMS if width >= _width(x))}
    steps.launch(
        CLUSTER_ATTENTION, variant, **shared_arguments(x, c), k_cache=x.k, v_cache=x.v, page_offsets=x.page_offsets,
        out=out, lse=lse,
    )  # fmt: skip


def _width(x: Inputs[Array]) -> int:
    return max(x.q.shape[-1], x.v.shape[-1])
