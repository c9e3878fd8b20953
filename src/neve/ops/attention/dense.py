"""Attention over dense tensors."""

from typing import Literal, Unpack, overload

from torch import Tensor

from neve.ops.attention.call import Attention, Inputs, Options, Precision, Window, window_sides
from neve.ops.attention.operator import Result, SharedOptions, attention_operator, delivered
from neve.ops.kv_cache.scales import split_scale

_OPERATOR = attention_operator("attention", differentiable=True)


class _Options(SharedOptions, total=False):
    mask: Tensor | None
    deterministic: bool
    precision: Precision | None
    block_mask: Tensor | None
    block_size: int


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    deterministic: bool = False,
    out: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    rope_theta: float | None = None,
    rope_scale: float = 1.0,
    precision: Precision | None = None,
    block_mask: Tensor | None = None,
    block_size: int = 128,
) -> Result:
    """Self or cross attention over a batch of equal lengths, with any ratio of query heads to KV heads (GQA).

    Args:
        q: `[batch, queries, heads, head dim]`. Only the last dimension must be contiguous.
        k, v: `[batch, keys, KV heads, head dim]`.
        mask: broadcasts to `[batch, heads, queries, keys]`. Bool, where True is visible, or added to the logits.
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
        deterministic: the gradients have the same bits on every run, as under `torch.use_deterministic_algorithms`.
        precision: "8bit" allows products in 8 bits, within the manual's bound, where they are faster.
        block_mask: bool `[batch or 1, heads or 1, query blocks, key blocks]`, False where a block's queries do not see
            a block's keys. That work is skipped.
        block_size: the tokens in a block, a multiple of 32. Multiples of 128 are the fastest.

    Returns:
        The output, or that and the LSE. Rows that see no key are zeros. Both are differentiable in q, k, v and sinks.

    Raises:
        ValueError, TypeError: if the tensors or options do not fit each other.
        UnsupportedError: on a GPU, unless q is bfloat16 or float16 and the head dims are multiples of 8 up to 512;
            for a gradient, with head dims over 256, KV scales, RoPE, `precision` or `block_mask`.
    """
    (k_scales, k_constant), (v_scales, v_constant) = split_scale(k_scale), split_scale(v_scale)
    inputs = Inputs(
        q, k, v, sinks, alibi_slopes, mask=mask, k_scales=k_scales, v_scales=v_scales, block_mask=block_mask
    )
    options = Options(
        causal, scale, *window_sides(window), softcap, batch_invariant, k_constant, v_constant, rope_theta, rope_scale,
        None, deterministic, precision, block_size,
    )  # fmt: skip
    return delivered(_OPERATOR(Attention(inputs, options, return_lse, out)), return_lse)
