"""The launch of dense attention in 8 bits. Needs no framework."""

from neve.ops.attention.call import OPEN_WINDOW, Constants, Inputs
from neve.ops.attention.features import unserved_features
from neve.ops.attention.kernels import DENSE_ATTENTION_8_BIT
from neve.runtime.arrays import Array, ceil_div
from neve.runtime.exports import read_facts
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

SERVES = frozenset(("dense", "block_mask"))
_TILE, _NARROWEST_HEAD, _WIDEST_HEAD = 128, 72, 128
# Rounding a row of q, k or v takes as long as 8 bits save on so many products of a query and a key.
PRODUCTS_FOR_A_ROW = 700


def serves(x: Inputs[Array], c: Constants, gpu: Gpu) -> bool:
    """Heads of 64 gain nothing, as the softmax bounds them."""
    if not c.allows_8_bits or not gpu.tier.wgmma or unserved_features(x, c, SERVES) or x.k.itemsize != 2:
        return False
    if c.batch_invariant or c.softcap or x.sinks is not None or min(c.left, c.right) < OPEN_WINDOW:
        return False
    (_, queries, heads, _), (_, keys, kv_heads, _) = x.q.shape, x.k.shape
    return (
        (x.block_mask is None or c.block_size % _TILE == 0)
        and _NARROWEST_HEAD <= max(x.q.shape[-1], x.v.shape[-1]) <= _WIDEST_HEAD
        and queries * heads * keys > PRODUCTS_FOR_A_ROW * (queries * heads + 2 * keys * kv_heads)
    )


def launch_dense_8_bit(x: Inputs[Array], c: Constants, out: Array, lse: Array | None, steps: Steps) -> None:
    (facts,) = read_facts(DENSE_ATTENTION_8_BIT, steps.gpu, dtype=out.dtype)
    (requests, queries, heads, _), (_, keys, kv_heads, _) = x.q.shape, x.k.shape
    of_kv_head = ceil_div(keys, _TILE) * facts["key_tile_bytes"] + facts["kv_head_bytes"]
    size = requests * (heads * ceil_div(queries, _TILE) * facts["query_tile_bytes"] + kv_heads * of_kv_head)
    size += steps.gpu.sm_count * facts["sm_bytes"]
    steps.launch(
        DENSE_ATTENTION_8_BIT, {"dtype": out.dtype}, q=x.q, k=x.k, v=x.v, block_mask=x.block_mask, out=out, lse=lse,
        scratch=steps.empty((size,), "uint8"), scale=c.scale, block_size=c.block_size, sm_count=steps.gpu.sm_count,
    )  # fmt: skip
