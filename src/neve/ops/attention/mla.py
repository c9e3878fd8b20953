"""Multi-head latent attention over a paged cache."""

from typing import Literal, Required, TypedDict, Unpack, overload

from torch import Tensor

from neve.ops.attention.call import Attention, Inputs, Options, Precision
from neve.ops.attention.operator import Result, attention_operator, delivered
from neve.ops.kv_cache.checks import kv_scale_constant
from neve.ops.kv_cache.scales import split_scale

_OPERATOR = attention_operator(
    "mla_attention", ("page_table", "kv_lens", "q_rope"), q="q_latent", k="latent_cache", v="latent_cache",
    k_scales="latent_scale", v_scales="latent_scale",
)  # fmt: skip


class _Options(TypedDict, total=False):
    scale: Required[float]
    q_offsets: Tensor | None
    page_offsets: Tensor | None
    batch_invariant: bool
    out: Tensor | None
    causal: bool
    indices: Tensor | None
    sinks: Tensor | None
    latent_scale: float | Tensor | None
    precision: Precision | None


@overload
def mla_attention(
    q_latent: Tensor, q_rope: Tensor | None, latent_cache: Tensor, rope_cache: Tensor | None, page_table: Tensor,
    kv_lens: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Options],
) -> Tensor: ...  # fmt: skip
@overload
def mla_attention(
    q_latent: Tensor, q_rope: Tensor | None, latent_cache: Tensor, rope_cache: Tensor | None, page_table: Tensor,
    kv_lens: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def mla_attention(
    q_latent: Tensor,
    q_rope: Tensor | None,
    latent_cache: Tensor,
    rope_cache: Tensor | None,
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
    indices: Tensor | None = None,
    sinks: Tensor | None = None,
    latent_scale: float | Tensor | None = None,
    precision: Precision | None = None,
) -> Result:
    """DeepSeek's MLA, in which all heads share one key, of a latent and a RoPE part. The latent is the value too.

    Args:
        q_latent, q_rope: `[tokens, heads, width]`, such as 512 and 64 wide. A model without a RoPE part gives None.
        latent_cache, rope_cache: `[pages, page size, width]`, in the queries' dtype or FP8; they may be views of one
            pool. Or one uint8 cache that `append_latent_` has packed, and None.
        page_table, kv_lens, q_offsets, page_offsets: each request's pages, keys and queries, as in `paged_attention`.
        scale: a logit is `scale * (q_latent . latent + q_rope . rope)`.
        return_lse: also return the natural log of each row's softmax denominator, in float32.
        batch_invariant: a request's results have the same bits in any batch.
        out: where to write, shaped like q_latent.
        causal: no query sees a later key than its own.
        indices, sinks, precision: as in `paged_attention`.
        latent_scale: what both caches are multiplied by: a number or a scalar tensor.

    Returns:
        The output, or that and the LSE. Rows that see no key, or that no request owns, are zeros.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for float32 or float64, or unless the widths are multiples of 8 (in FP8, of 16)
            up to 512 and 64.
    """
    if scale is None:
        raise TypeError("scale must be a number, not NoneType: the widths do not tell it")
    if q_rope is None and isinstance(q_latent, Tensor):
        q_rope = q_latent[..., :0]
    scales, constant = split_scale(latent_scale)
    kv_scale_constant("latent_scale", constant)
    inputs = Inputs(
        q_latent, latent_cache, latent_cache, sinks, q_offsets=q_offsets, kv_lens=kv_lens, page_table=page_table,
        page_offsets=page_offsets, k_scales=scales, v_scales=scales, q_rope=q_rope, rope_cache=rope_cache,
        indices=indices,
    )  # fmt: skip
    options = Options(
        causal, scale, batch_invariant=batch_invariant, k_scale=constant, v_scale=constant, precision=precision
    )
    return delivered(_OPERATOR(Attention(inputs, options, return_lse, out)), return_lse)
