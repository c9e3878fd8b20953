"""The launch of the prefill kernel, or of its 8-bit form. Needs no framework."""

from typing import Any, NamedTuple

from neve.build.kernel import Kernel, Variant
from neve.ops.attention.call import Constants, Inputs
from neve.ops.attention.features import check_served, shared_arguments, unserved_features
from neve.ops.attention.kernels import (
    ATTENTION_8_BIT,
    BLOCK_SPARSE_DIMS,
    EIGHT_BIT_DIMS,
    LATENT_DIM,
    LATENT_DIMS,
    MLA_FEW_HEADS,
    PLAIN_PREFILL_DIMS,
    PREFILL_ATTENTION,
    PREFILL_DIMS,
    Dims,
)
from neve.runtime.arrays import Array, ceil_div
from neve.runtime.checks import INT32_MAX
from neve.runtime.exports import read_facts
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

_SERVED_IN_8_BITS = frozenset((
    "paged", "latent", "page_table", "page_offsets", "q_rope", "rope_cache", "indices",
    "tree_mask", "packed_mask", "mask_offsets", "alibi_slopes", "k_scales", "v_scales", "k_scale", "v_scale",
))  # fmt: skip
SERVES = _SERVED_IN_8_BITS | {
    "dense", "ragged", "kv_offsets", "mask", "rope_theta", "rope_scale", "k_block_scales", "v_block_scales",
    "block_mask",
}  # fmt: skip
# Room for the partial results of split-KV. The kernel splits no further than this allows.
_SLOTS_PER_SM = 2
_E4M3 = "float8_e4m3fn"
_FEW_HEADS = 16


class Taken(NamedTuple):
    """Another kernel takes the requests that have at most so many queries and keys."""

    queries: int = 0
    keys: int = INT32_MAX - 1


_NONE_TAKEN = Taken()


def padded_dims(x: Inputs[Array], choices: Dims) -> dict[str, int]:
    """MLA's RoPE part has a place of its own, whatever its width."""
    qk_dim, v_dim = next((qk, v) for qk, v in choices if qk >= x.q.shape[-1] and v >= x.out_shape()[-1])
    return {"qk_dim": qk_dim, "v_dim": v_dim}


def has_extras(x: Inputs[Array], c: Constants) -> bool:
    rare = (x.mask, x.tree_mask, x.packed_mask, x.alibi_slopes, x.indices)
    return c.softcap != 0 or any(array is not None for array in rare)


def multiplies_in_8_bits(x: Inputs[Array], c: Constants, gpu: Gpu) -> bool:
    """Heads of 64 gain nothing, as the softmax bounds them."""
    if not c.allows_8_bits or c.batch_invariant or not gpu.tier.wgmma or x.k.dtype != _E4M3:
        return False
    narrowest, widest = (256, 512) if x.layout == "latent" else (64, 256)
    rows = [array for array in (x.k, x.v, x.rope_cache) if array is not None]
    rows += [array for array in (x.q, x.q_rope) if array is not None and array.itemsize == 1]
    return (
        not unserved_features(x, c, _SERVED_IN_8_BITS)
        and narrowest < max(x.q.shape[-1], x.v.shape[-1]) <= widest
        and all(array.dtype == _E4M3 and array.rows_start_on(16) and array.shape[-1] % 16 == 0 for array in rows)
    )


def has_few_heads(x: Inputs[Array], c: Constants, gpu: Gpu) -> bool:
    """Whether MLA has so few rows for each token's chosen keys, or on average for each request's."""
    if x.layout != "latent" or not gpu.tier.wgmma or padded_dims(x, LATENT_DIMS)["v_dim"] < LATENT_DIM:
        return False
    tokens, heads, _ = x.q.shape
    if x.indices is not None:
        return heads <= _FEW_HEADS
    return tokens * heads <= _FEW_HEADS * x.requests() and not c.batch_invariant


def launch_prefill(
    x: Inputs[Array], c: Constants, out: Array, lse: Array | None, steps: Steps,
    *, taken: Taken = _NONE_TAKEN, softmax_stats: Array | None = None,
) -> None:  # fmt: skip
    check_served("attention", x, c, SERVES)
    converts = x.k.itemsize == 1 or c.rope_theta != 0
    dims = LATENT_DIMS if x.layout == "latent" else PREFILL_DIMS if converts else PLAIN_PREFILL_DIMS
    extras = x.layout == "latent" or has_extras(x, c)
    variant: Variant = {"dtype": out.dtype, **padded_dims(x, dims), "converts": int(converts), "extras": int(extras)}
    step_lists = None
    if x.block_mask is not None and x.k.shape[1] > 0:
        variant = {"dtype": out.dtype, **padded_dims(x, BLOCK_SPARSE_DIMS), "converts": 0, "extras": 2}
        step_lists = _allocate_step_lists(x, variant, steps)
    steps.launch(
        PREFILL_ATTENTION, variant, **_arguments(PREFILL_ATTENTION, variant, x, c, steps), out=out, lse=lse,
        k_block_scales=x.k_block_scales, v_block_scales=x.v_block_scales, softmax_stats=softmax_stats,
        rope_theta=c.rope_theta, rope_scale=c.rope_scale, fewest_queries=taken.queries + 1, fewest_keys=taken.keys + 1,
        block_mask=x.block_mask, block_size=c.block_size, step_lists=step_lists,
    )  # fmt: skip


def launch_8_bit(x: Inputs[Array], c: Constants, out: Array, lse: Array | None, steps: Steps, *, taken: Taken) -> None:
    variant: Variant = {"dtype": out.dtype, **padded_dims(x, EIGHT_BIT_DIMS)}
    codes = tail_codes = scales = None
    if x.q.dtype != _E4M3:
        codes, scales = steps.empty(x.q.shape, _E4M3), steps.empty(x.q.shape[:-1], "float32")
        tail_codes = x.q_rope and steps.empty(x.q_rope.shape, _E4M3)
    steps.launch(
        ATTENTION_8_BIT, variant, **_arguments(ATTENTION_8_BIT, variant, x, c, steps), out=out, lse=lse,
        q_codes=codes, q_tail_codes=tail_codes, q_scales=scales, fewest_queries=taken.queries + 1,
    )  # fmt: skip


def launch_few_heads(x: Inputs[Array], c: Constants, out: Array, lse: Array | None, steps: Steps) -> None:
    check_served("attention", x, c, _SERVED_IN_8_BITS)
    variant: Variant = {"dtype": out.dtype, "converts": int(x.k.itemsize == 1)}
    steps.launch(MLA_FEW_HEADS, variant, **_arguments(MLA_FEW_HEADS, variant, x, c, steps), out=out, lse=lse)


def _allocate_step_lists(x: Inputs[Array], variant: Variant, steps: Steps) -> Array:
    (facts,) = read_facts(PREFILL_ATTENTION, steps.gpu, **variant)
    (requests, queries, heads, _), (_, keys, kv_heads, _) = x.q.shape, x.k.shape
    row_tiles = ceil_div(queries * heads // kv_heads, facts["tile_rows"])
    return steps.empty((requests * kv_heads * row_tiles * (ceil_div(keys, facts["step_keys"]) + 2),), "int32")


def _arguments(kernel: Kernel, variant: Variant, x: Inputs[Array], c: Constants, steps: Steps) -> dict[str, Any]:
    (facts,), sm_count = read_facts(kernel, steps.gpu, **variant), steps.gpu.sm_count
    # Where all requests are alike, the list's fixed part holds them.
    listed = 0 if x.layout == "dense" or x.indices else x.requests()
    # Under a block mask the items' lengths are not known in time to split them.
    slots = (1 if c.batch_invariant or x.block_mask else 1 + _SLOTS_PER_SM) * sm_count
    return shared_arguments(x, c) | {
        "k": x.k, "v": x.v, "q_tail": x.q_rope, "k_tail": x.rope_cache, "indices": x.indices,
        # Ragged keys are pages of one key, listed in order. A call has one kind of mask at most.
        "page_offsets": x.kv_offsets or x.page_offsets, "mask": x.mask or x.tree_mask or x.packed_mask,
        "mask_offsets": x.mask_offsets, "alibi_slopes": x.alibi_slopes, "blocks": sm_count,
        "work_list": steps.empty((facts["list_bytes"] + facts["band_bytes"] * listed,), "uint8"),
        "partials": steps.empty((slots * facts["slot_bytes"],), "uint8"),
    }  # fmt: skip
