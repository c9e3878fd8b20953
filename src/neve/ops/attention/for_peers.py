"""Attention with the options that only other libraries' interfaces have. It is not public.

`packed_mask`, with `mask_offsets`: each request's `[queries, keys]` mask, a bit for each entry with the lowest bit
first, from the byte that its offset names. A set bit is visible.

`rope_theta` and `rope_scale`: queries and keys come unrotated. At position p, columns i and i + D / 2 turn by
`p * rope_theta ** (-2 * i / D) / rope_scale`.

`k_block_scales` and `v_block_scales`: the caches are NVFP4, as uint8 `[..., D / 2]` with the even column in the low
nibble. These are their e4m3 scales `[..., D / 16]`, and `k_scale` and `v_scale` the global ones.
"""

from typing import Any

from torch import Tensor

from neve.ops.attention.attention import DENSE
from neve.ops.attention.front import Result
from neve.ops.attention.mla_attention import LATENT
from neve.ops.attention.paged_attention import PAGED
from neve.ops.attention.ragged_attention import RAGGED


def attention(q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None = None, **options: Any) -> Result:
    return DENSE.run({"q": q, "k": k, "v": v}, {"mask": mask}, **options)


def mla_attention(
    q_latent: Tensor, q_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, page_table: Tensor, kv_lens: Tensor,
    *, q_offsets: Tensor | None = None, page_offsets: Tensor | None = None, **options: Any,
) -> Result:  # fmt: skip
    """It need not be causal."""
    required = {
        "q_latent": q_latent, "q_rope": q_rope, "latent_cache": latent_cache, "rope_cache": rope_cache,
        "page_table": page_table, "kv_lens": kv_lens,
    }  # fmt: skip
    return LATENT.run(required, {"q_offsets": q_offsets, "page_offsets": page_offsets}, **options)


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, kv_offsets: Tensor, *, causal: bool = False, **options: Any
) -> Result:
    required = {"q": q, "k": k, "v": v, "q_offsets": q_offsets, "kv_offsets": kv_offsets}
    optional = {name: options.pop(name, None) for name in ("kv_lens", "packed_mask", "mask_offsets")}
    return RAGGED.run(required, optional, causal=causal, **options)


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, kv_lens: Tensor,
    *, causal: bool = True, **options: Any,
) -> Result:  # fmt: skip
    required = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}
    names = ("q_offsets", "page_offsets", "packed_mask", "mask_offsets", "k_block_scales", "v_block_scales")
    optional = {name: options.pop(name, None) for name in names}
    return PAGED.run(required, optional, causal=causal, **options)
