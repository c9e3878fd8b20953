"""Attention over sequences of different lengths, packed end to end."""

from typing import Literal, Unpack, overload

from torch import Tensor

from neve.ops.attention import rules
from neve.ops.attention.front import Operator, Options, Result
from neve.ops.attention.options import Window

RAGGED = Operator("ragged_attention", rules.check_ragged_attention, differentiable=True)


class _Options(Options, total=False):
    kv_lens: Tensor | None
    max_q_len: int | None
    deterministic: bool


@overload
def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, kv_offsets: Tensor,
    *, return_lse: Literal[False] = False, **options: Unpack[_Options],
) -> Tensor: ...  # fmt: skip
@overload
def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, kv_offsets: Tensor,
    *, return_lse: Literal[True], **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    *,
    causal: bool = False,
    kv_lens: Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    deterministic: bool = False,
    out: Tensor | None = None,
) -> Result:
    """Attention of each request's queries to its own keys and values.

    Args:
        q: `[tokens, heads, head dim]`.
        k, v: `[KV tokens, KV heads, head dim]`.
        q_offsets, kv_offsets: `[requests + 1]`, where each request's queries, and its keys, start.
        kv_lens: `[requests]`. Only so many of a request's keys are used.
        max_q_len: a hint, which this operator does not need.

    The other options are those of `attention`. Rows that see no key, or that no request owns, are zeros.
    """
    return RAGGED.run(
        {"q": q, "k": k, "v": v, "q_offsets": q_offsets, "kv_offsets": kv_offsets}, {"kv_lens": kv_lens},
        causal=causal, max_q_len=max_q_len, scale=scale, window=window, softcap=softcap, sinks=sinks,
        alibi_slopes=alibi_slopes, return_lse=return_lse, batch_invariant=batch_invariant,
        deterministic=deterministic, out=out,
    )  # fmt: skip
