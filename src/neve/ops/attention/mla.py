"""Multi-head latent attention over a paged cache."""

from typing import Literal, Required, TypedDict, Unpack, overload

from torch import Tensor

from neve.ops.attention.call import Attention, Inputs, Options
from neve.ops.attention.operator import Result, attention_operator, delivered

_OPERATOR = attention_operator(
    "mla_attention", ("page_table", "kv_lens", "q_rope", "rope_cache"), q="q_latent", k="latent_cache", v="latent_cache"
)


class _Options(TypedDict, total=False):
    scale: Required[float]
    q_offsets: Tensor | None
    page_offsets: Tensor | None
    batch_invariant: bool
    out: Tensor | None
    causal: bool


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
    causal: bool = True,
) -> Result:
    """DeepSeek's MLA, in which all heads share one key, of a latent and a RoPE part. The latent is the value too.

    Args:
        q_latent, q_rope: `[tokens, heads, 512]` and `[tokens, heads, 64]`.
        latent_cache, rope_cache: `[pages, page size, 512]` and `[pages, page size, 64]`; they may be views of one pool.
        page_table, kv_lens, q_offsets, page_offsets: each request's pages, keys and queries, as in `paged_attention`.
        scale: a logit is `scale * (q_latent . latent + q_rope . rope)`.
        return_lse: also return the natural log of each row's softmax denominator, in float32.
        batch_invariant: a request's results have the same bits in any batch.
        out: where to write, shaped like q_latent.
        causal: no query sees a later key than its own.

    Returns:
        The output, or that and the LSE. Rows that see no key, or that no request owns, are zeros.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for other widths, or other dtypes than bfloat16 and float16.
    """
    if scale is None:
        raise TypeError("scale must be a number, not NoneType: the widths do not tell it")
    inputs = Inputs(
        q_latent, latent_cache, latent_cache, q_offsets=q_offsets, kv_lens=kv_lens, page_table=page_table,
        page_offsets=page_offsets, q_rope=q_rope, rope_cache=rope_cache,
    )  # fmt: skip
    options = Options(causal, scale, batch_invariant=batch_invariant)
    return delivered(_OPERATOR(Attention(inputs, options, return_lse, out)), return_lse)
