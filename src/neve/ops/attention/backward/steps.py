"""The backward kernel's launch. Needs no framework."""

import math
from typing import Any, NamedTuple

from neve.ops.attention.call import OPEN_WINDOW, Constants, Inputs
from neve.ops.attention.kernels import ATTENTION_BACKWARD, PREFILL_DIMS
from neve.ops.attention.prefill.steps import has_extras, launch_prefill, padded_dims
from neve.runtime.arrays import Array, ceil_div, round_up
from neve.runtime.exports import read_facts
from neve.runtime.steps import Steps

SERVES = frozenset(("dense", "ragged", "kv_offsets", "mask", "alibi_slopes"))
# What a block for each head adds to the time, in loading the keys again and in summing their gradients. For short
# requests it is more: as much as so many queries take on an H100.
_COST_OF_A_PART, _QUERIES_FOR_A_PART = 0.1, 380


class Forward(NamedTuple):
    """The forward pass's results, and their gradients."""

    out: Array
    lse: Array
    d_out: Array
    d_lse: Array | None


class Gradients(NamedTuple):
    dq: Array
    dk: Array
    dv: Array


def launch_backward(x: Inputs[Array], c: Constants, forward: Forward, wanted: Gradients, steps: Steps) -> Array:
    """Returns the rows' statistics, of which the second is dO . O - dLSE."""
    *leading, heads, _ = x.q.shape
    variant: dict[str, Any] = {"dtype": x.q.dtype, **padded_dims(x, PREFILL_DIMS), "extras": int(has_extras(x, c))}
    (facts,) = read_facts(ATTENTION_BACKWARD, steps.gpu, **variant)
    softmax_stats = None
    if x.mask is not None and x.mask.dtype != "bool":
        # Beside a huge bias the LSE has rounded the logarithm of the sum away, so the two are found again.
        softmax_stats = steps.empty((*leading, heads, 2), "float32")
        out, lse = (steps.empty(result.shape, result.dtype) for result in (forward.out, forward.lse))
        launch_prefill(x, c, out, lse, steps, softmax_stats=softmax_stats)

    paired = c.left == OPEN_WINDOW and c.right == 0
    key_tiles = ceil_div(x.k.shape[-3], facts["tile_rows"] << paired) * (x.requests() if x.layout == "dense" else 1)
    sm_count = 1 if c.deterministic and c.batch_invariant else steps.gpu.sm_count
    key_heads = _choose_key_heads(key_tiles, math.prod(leading) / max(x.requests(), 1), heads, x.k.shape[-2], sm_count)
    dk_parts, dv_parts = (
        None if key_heads == keys.shape[-2] else steps.empty((*keys.shape[:-2], key_heads, keys.shape[-1]), keys.dtype)
        for keys in (x.k, x.v)
    )
    stats, placed, query_sums = steps.empty((*leading, heads, facts["row_stats_words"]), "float32"), None, None
    if x.layout == "ragged":
        placed = steps.empty((facts["placed_request_bytes"] * (x.requests() + 1),), "uint8")
    if facts["adds_to_queries"] and not c.deterministic and x.k.shape[-3] > 0:
        tokens = round_up(math.prod(leading), facts["tokens_together"])
        query_sums = steps.empty((heads, tokens, variant["qk_dim"]), "float32")
    segment_sums = None
    # The rows that a tile meets are rounded up to whole steps, and the limit down. No step is longer than a tile.
    slack, widest = 2 * facts["tile_rows"], c.left + c.right + facts["tile_rows"]
    queries, keys = (min(rows.shape[-3], widest) + slack for rows in (x.q, x.k))
    words = [0]
    if queries * ceil_div(heads, key_heads) > facts["most_chained_rows"]:
        words.append(math.prod(x.k.shape[:-2]) * key_heads * (variant["qk_dim"] + variant["v_dim"]))
    if keys > facts["most_chained_rows"] and query_sums is None:
        words.append(math.prod(leading) * heads * variant["qk_dim"])
    if max(words) > 0:
        segment_sums = steps.empty((max(words),), "float32")
    steps.launch(
        ATTENTION_BACKWARD, variant, q=x.q, k=x.k, v=x.v, kv_lens=x.kv_lens, q_offsets=x.q_offsets,
        kv_offsets=x.kv_offsets, mask=x.mask, alibi_slopes=x.alibi_slopes, **forward._asdict(),
        softmax_stats=softmax_stats, **wanted._asdict(), dk_parts=dk_parts, dv_parts=dv_parts, stats=stats,
        placed=placed, query_sums=query_sums, segment_sums=segment_sums, scale=c.scale, softcap=c.softcap,
        window_left=c.left, window_right=c.right, paired=paired, sm_count=steps.gpu.sm_count,
    )  # fmt: skip
    return stats


def _choose_key_heads(key_tiles: int, queries: float, heads: int, kv_heads: int, sm_count: int) -> int:
    """How many blocks share the heads of a tile of keys: the KV heads, or a multiple where that fills the GPU."""
    group, cost = heads // kv_heads, max(_COST_OF_A_PART, _QUERIES_FOR_A_PART / queries)

    def time(parts: int) -> float:
        if group % parts:  # Blocks of two lengths end at any time.
            in_heads = key_tiles * heads / sm_count + ceil_div(group, parts) / 2
        else:
            in_heads = ceil_div(key_tiles * kv_heads * parts, sm_count) * group / parts
        return max(in_heads, ceil_div(group, parts)) * (1 + cost * parts / group)

    return kv_heads * min(range(1, min(group, sm_count) + 1), key=time)
