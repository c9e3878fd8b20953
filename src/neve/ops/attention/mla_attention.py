"""Multi-head latent attention over a paged cache."""

from typing import Literal, Required, TypedDict, Unpack, overload

from torch import Tensor

from neve.ops.attention import rules
from neve.ops.attention.front import Operator, Result
from neve.runtime.rules import as_float

LATENT = Operator("mla_attention", rules.check_mla_attention)


class _Options(TypedDict, total=False):
    scale: Required[float]
    q_offsets: Tensor | None
    page_offsets: Tensor | None
    batch_invariant: bool
    out: Tensor | None


@overload
def mla_attention(
    q_latent: Tensor, q_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, page_table: Tensor, kv_lens: Tensor,
    *, return_lse: Literal[False] = False, **options: Unpack[_Options],
) -> Tensor: ...  # fmt: skip
@overload
def mla_attention(
    q_latent: Tensor, q_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, page_table: Tensor, kv_lens: Tensor,
    *, return_lse: Literal[True], **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def mla_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    q_offsets: Tensor | None = None,
    page_offsets: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Result:
    """Causal attention in which all heads share one key, of a latent and a RoPE part. The latent is the value too.

    Args:
        q_latent, q_rope: `[tokens, heads, 512]` and `[tokens, heads, 64]`.
        latent_cache, rope_cache: `[pages, page size, 512]` and `[pages, page size, 64]`; they may be views of one pool.
        scale: a logit is `scale * (q_latent . latent + q_rope . rope)`.
        out: where to write, shaped like q_latent.

    The other arguments are those of `paged_attention`.
    """
    return LATENT.run(
        {
            "q_latent": q_latent, "q_rope": q_rope, "latent_cache": latent_cache, "rope_cache": rope_cache,
            "page_table": page_table, "kv_lens": kv_lens,
        },
        {"q_offsets": q_offsets, "page_offsets": page_offsets},
        causal=True, scale=as_float("scale", scale), return_lse=return_lse, batch_invariant=batch_invariant, out=out,
    )  # fmt: skip
