"""The launch of the kernel for many short sequences. Needs no framework."""

import math

from neve.ops.attention.call import Constants, Inputs
from neve.ops.attention.features import unserved_features
from neve.ops.attention.kernels import SHORT_ATTENTION
from neve.runtime.arrays import Array, round_up
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

SERVES = frozenset(("dense", "ragged", "kv_offsets", "k_scales", "v_scales", "k_scale", "v_scale"))
MOST_TOKENS = 64
"""Of a request's queries, and of its keys."""
_WIDEST_HEAD = 128
# Rows times keys times the head dim. On an H100 the prefill kernel is faster from somewhat more.
_MOST_PRODUCTS = 64**3
_FEWEST_ITEMS_FOR_AN_SM = 4


def is_faster(x: Inputs[Array], c: Constants, gpu: Gpu) -> bool:
    """Ragged requests are judged by their mean lengths."""
    if unserved_features(x, c, SERVES) or c.softcap or c.batch_invariant:
        return False
    requests, kv_heads = x.requests(), x.k.shape[-2]
    if max(x.q.shape[-1], x.v.shape[-1]) > _WIDEST_HEAD or requests * kv_heads < _FEWEST_ITEMS_FOR_AN_SM * gpu.sm_count:
        return False
    queries, keys = (math.prod(rows.shape[:-2]) / requests for rows in (x.q, x.k))
    longest = MOST_TOKENS if x.layout == "dense" else MOST_TOKENS // 2
    products = queries * x.q.shape[-2] / kv_heads * keys * round_up(max(x.q.shape[-1], x.v.shape[-1]), 64)
    return max(queries, keys) <= longest and products <= _MOST_PRODUCTS


def launch_short(x: Inputs[Array], c: Constants, out: Array, lse: Array | None, steps: Steps) -> None:
    """It writes the rows of the requests that are short enough."""
    steps.launch(
        SHORT_ATTENTION, {"dtype": x.q.dtype}, q=x.q, k=x.k, v=x.v, kv_lens=x.kv_lens, q_offsets=x.q_offsets,
        kv_offsets=x.kv_offsets, sinks=x.sinks, k_scales=x.k_scales, v_scales=x.v_scales, out=out, lse=lse,
        starts=x.q_offsets and steps.empty(x.q_offsets.shape, "int32"), scale=c.scale, k_scale=c.k_scale,
        v_scale=c.v_scale, window_left=c.left, window_right=c.right, most_queries=MOST_TOKENS, most_keys=MOST_TOKENS,
    )  # fmt: skip
