"""Attention over a paged KV cache."""

from typing import Literal, Unpack, overload

from torch import Tensor

from neve.ops.attention import rules
from neve.ops.attention.front import Operator, Options, Result
from neve.ops.attention.options import Window

PAGED = Operator("paged_attention", rules.check_paged_attention)


class _Options(Options, total=False):
    q_offsets: Tensor | None
    page_offsets: Tensor | None
    tree_mask: Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    max_q_len: int | None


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
) -> Result:
    """Attention of each request's queries to its keys and values in a paged cache.

    Args:
        q: `[tokens, heads, head dim]`.
        k_cache, v_cache: `[pages, page size, KV heads, head dim]`, with any strides, in q's dtype or FP8.
        page_table: `[requests, pages]`, or a flat list with `page_offsets`. A page out of range is masked.
        kv_lens: `[requests]`, counting the new tokens.
        q_offsets: `[requests + 1]`, where each request's queries start. Without it each has one.
        page_offsets: `[requests + 1]`, where each request's pages start in a flat `page_table`.
        tree_mask: bool `[tokens, n]`. A query sees its request's j-th new token only where its row has True at j.
        k_scale, v_scale: what the cached values are multiplied by: a number, a scalar tensor or `[KV heads]`.
        max_q_len: a hint, which keeps a batch of short requests on the decode kernel. A wrong one costs speed only.

    The other options are those of `attention`. Rows that see no key, or that no request owns, are zeros.
    """
    return PAGED.run(
        {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens},
        {"q_offsets": q_offsets, "page_offsets": page_offsets, "tree_mask": tree_mask},
        causal=causal, k_scale=k_scale, v_scale=v_scale, max_q_len=max_q_len, scale=scale, window=window,
        softcap=softcap, sinks=sinks, alibi_slopes=alibi_slopes, return_lse=return_lse,
        batch_invariant=batch_invariant, out=out,
    )  # fmt: skip
