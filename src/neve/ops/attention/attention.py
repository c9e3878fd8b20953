"""Attention over dense tensors."""

from typing import Literal, Unpack, overload

from torch import Tensor

from neve.ops.attention import rules
from neve.ops.attention.front import Operator, Options, Result
from neve.ops.attention.options import Window

DENSE = Operator("attention", rules.check_attention, differentiable=True)


class _Options(Options, total=False):
    mask: Tensor | None
    deterministic: bool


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
) -> Result:
    """Self or cross attention over a batch of equal lengths.

    Args:
        q: `[batch, queries, heads, head dim]`, with any strides.
        k, v: `[batch, keys, KV heads, head dim]`.
        causal: the last query is at the last key, and no query sees a later key than its own.
        mask: broadcasts to `[batch, heads, queries, keys]`. Bool, where True is visible, or added to the logits.
        scale: of the logits; `head dim ** -0.5` by default.
        window: `(left, right)` keeps the keys from `p - left` to `p + right`; None leaves a side open.
        softcap: logits become `softcap * tanh(logit / softcap)`.
        sinks: `[heads]`, one more logit in each row's softmax, which has no value.
        alibi_slopes: `[heads]` or `[batch, heads]`; a logit loses its slope times the distance to its key.
        return_lse: also return the natural log of each row's softmax denominator, in float32.
        batch_invariant: a request's results have the same bits in any batch.
        deterministic: the gradients have the same bits on every run, as under `torch.use_deterministic_algorithms`.
        out: where to write, shaped like q with v's head dim.

    Rows that see no key are zeros. Both results are differentiable in q, k, v and the sinks.
    """
    return DENSE.run(
        {"q": q, "k": k, "v": v}, {"mask": mask},
        causal=causal, scale=scale, window=window, softcap=softcap, sinks=sinks, alibi_slopes=alibi_slopes,
        return_lse=return_lse, batch_invariant=batch_invariant, deterministic=deterministic, out=out,
    )  # fmt: skip
