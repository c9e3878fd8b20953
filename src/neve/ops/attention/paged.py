"""Attention over a paged KV cache."""

from typing import Literal, Unpack, overload

from torch import Tensor

from neve.ops.attention.call import Attention, Inputs, Options, Precision, Window, window_sides
from neve.ops.attention.operator import Result, SharedOptions, attention_operator, delivered
from neve.ops.kv_cache.scales import split_scale

_OPERATOR = attention_operator("paged_attention", ("page_table", "kv_lens"), k="k_cache", v="v_cache")


class _Options(SharedOptions, total=False):
    q_offsets: Tensor | None
    page_offsets: Tensor | None
    tree_mask: Tensor | None
    max_q_len: int | None
    packed_mask: Tensor | None
    mask_offsets: Tensor | None
    k_block_scales: Tensor | None
    v_block_scales: Tensor | None
    indices: Tensor | None
    precision: Precision | None


@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, kv_lens: Tensor,
    *, return_lse: Literal[False] = False, **options: Unpack[_Options],
) -> Tensor: ...  # fmt: skip
@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, kv_lens: Tensor,
    *, return_lse: Literal[True], **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    q_offsets: Tensor | None = None,
    page_offsets: Tensor | None = None,
    causal: bool = True,
    tree_mask: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    packed_mask: Tensor | None = None,
    mask_offsets: Tensor | None = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    rope_theta: float | None = None,
    rope_scale: float = 1.0,
    indices: Tensor | None = None,
    precision: Precision | None = None,
) -> Result:
    """Attention of each request's queries to its keys and values in a paged cache: decoding, prompts or both.

    Args:
        q: `[tokens, heads, head dim]`. Beside FP8 caches it may be FP8, and the output is then bfloat16.
        k_cache, v_cache: `[pages, page size, KV heads, head dim]`, in q's dtype or FP8. Only the last dimension must be
            contiguous.
        page_table: `[requests, pages]`, or a flat list with `page_offsets`. A page out of range is masked.
        kv_lens: `[requests]`, counting the new tokens.
        q_offsets: `[requests + 1]`, where each request's queries start. Without it each has one.
        page_offsets: `[requests + 1]`, where each request's pages start in a flat `page_table`.
        tree_mask: bool `[tokens, n]`. A query sees its request's j-th new token only where its row has True at j.
        indices: `[tokens, n]`, the positions in its request of the only keys that a query may see. -1 is skipped.
        precision: "8bit" allows the products with an e4m3 cache to run in 8 bits, which rounds queries and weights.
        max_q_len: a hint, which keeps a batch of short requests on the decode kernel. A wrong one costs speed only.
        k_block_scales, v_block_scales: the caches are NVFP4, as uint8 `[..., D / 2]` with the even column in the low
            nibble. These are their e4m3 scales `[..., D / 16]`, and `k_scale` and `v_scale` the global ones.
        packed_mask, mask_offsets: each request's `[queries, keys]` mask as uint8, a bit for each entry with the lowest
            bit first, from the byte that its offset `[requests + 1]` names. A set bit is visible.
        causal: a request's last query is at its last key, and no query sees a later key than its own.
        scale: of the logits; `head dim ** -0.5` by default.
        window: `(left, right)` keeps the keys from `p - left` to `p + right`; None leaves a side open.
        softcap: logits become `softcap * tanh(logit / softcap)`.
        sinks: `[heads]`, one more logit in each row's softmax, which has no value.
        alibi_slopes: `[heads]` or `[requests, heads]`; a logit loses its slope times the distance to its key.
        return_lse: also return the natural log of each row's softmax denominator, in float32.
        batch_invariant: a request's results have the same bits in any batch.
        out: where to write, shaped like q with the values' head dim.
        k_scale, v_scale: what the keys and values are multiplied by: a number, a scalar tensor or `[KV heads]`.
        rope_theta, rope_scale: q and the keys come unrotated, and the kernel applies RoPE. At position p, columns i and
            i + D / 2 turn by `p * rope_theta ** (-2 * i / D) / rope_scale`.

    Returns:
        The output, or that and the LSE. Rows that see no key, or that no request owns, are zeros.

    Raises:
        ValueError, TypeError: if the tensors or options do not fit each other.
        UnsupportedError: on a GPU, for float32 or float64, unless the head dims are multiples of 8 up to 512, and
            unless the caches' rows start on multiples of 8 elements.
    """
    (k_scales, k_constant), (v_scales, v_constant) = split_scale(k_scale), split_scale(v_scale)
    inputs = Inputs(
        q, k_cache, v_cache, sinks, alibi_slopes, q_offsets, kv_lens=kv_lens, page_table=page_table,
        page_offsets=page_offsets, tree_mask=tree_mask, packed_mask=packed_mask, mask_offsets=mask_offsets,
        k_scales=k_scales, v_scales=v_scales, k_block_scales=k_block_scales, v_block_scales=v_block_scales,
        indices=indices,
    )  # fmt: skip
    options = Options(
        causal, scale, *window_sides(window), softcap, batch_invariant, k_constant, v_constant, rope_theta, rope_scale,
        max_q_len, precision=precision,
    )  # fmt: skip
    return delivered(_OPERATOR(Attention(inputs, options, return_lse, out)), return_lse)
