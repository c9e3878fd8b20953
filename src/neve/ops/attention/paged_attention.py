"""Attention over a paged KV cache."""

from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from neve.ops.attention import plan
from neve.ops.attention.kernels import PAGED_ATTENTION
from neve.ops.attention.kv_scale import KvScale, split_kv_scale
from neve.ops.attention.reference import attend
from neve.runtime import tensors
from neve.runtime.launch import find_launch
from neve.runtime.library import define_op
from neve.runtime.rules import as_count, as_float


class _Options(TypedDict, total=False):
    q_offsets: Tensor | None
    page_offsets: Tensor | None
    causal: bool
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    max_q_len: int | None
    scale: float | None
    window: plan.Window | None
    softcap: float | None
    sinks: Tensor | None
    batch_invariant: bool
    out: Tensor | None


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
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    window: plan.Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of each request's queries to its keys and values in a paged cache.

    Args:
        q: `[tokens, heads, head dim]`.
        k_cache, v_cache: `[pages, page size, KV heads, head dim]`, with any strides, in q's dtype or FP8.
        page_table: `[requests, pages]`, or a flat list with `page_offsets`. A page out of range is masked.
        kv_lens: `[requests]`, counting the new tokens.
        q_offsets: `[requests + 1]`, where each request's queries start. Without it each has one.
        page_offsets: `[requests + 1]`, where each request's pages start in a flat `page_table`.
        causal: a request's last query is at its last key, and no query sees a later key than its own.
        k_scale, v_scale: what the cached values are multiplied by: a number, a scalar tensor or `[KV heads]`.
        max_q_len: a hint, which never changes the result.
        scale: of the logits; `head dim ** -0.5` by default.
        window: `(left, right)` keeps the keys from `p - left` to `p + right`; None leaves a side open.
        softcap: logits become `softcap * tanh(logit / softcap)`.
        sinks: `[heads]`, one more logit in each row's softmax, which has no value.
        return_lse: also return the natural log of each row's softmax denominator, `[tokens, heads]` in float32.
        batch_invariant: a request's results have the same bits in any batch.
        out: where to write, `[tokens, heads, v_cache's head dim]`.

    Rows that see no key, or that no request owns, are zeros.
    """
    k_scales, v_scales = split_kv_scale("k_scale", k_scale), split_kv_scale("v_scale", v_scale)
    arrays = tensors.describe(
        {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens},
        {
            "q_offsets": q_offsets,
            "page_offsets": page_offsets,
            "sinks": sinks,
            "k_scale": k_scales.tensor,
            "v_scale": v_scales.tensor,
            "out": out,
        },
    )
    kernel = tensors.needs_kernel(q)
    plan.check_paged_attention(arrays, kernel)
    tensors.check_rows(q=q, k_cache=k_cache, v_cache=v_cache, out=out)
    tensors.check_writable(out=out)
    if kernel:
        tensors.check_aligned(k_cache=k_cache, v_cache=v_cache)
    if scale is not None:
        scale = as_float("scale", scale)
    if max_q_len is not None:
        # Unused beyond this: the kernel shapes its tiles to each request's own length.
        as_count("max_q_len", max_q_len)
    left, right = plan.window_sides(window, causal)
    softcap = plan.softcap_constant(softcap)

    if out is None:
        out = q.new_empty((q.shape[0], q.shape[1], v_cache.shape[3]))
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    _OP(
        q, k_cache, v_cache, page_table, kv_lens, q_offsets, page_offsets, sinks, k_scales.tensor, v_scales.tensor,
        out, lse, scale, softcap, k_scales.constant, v_scales.constant, left, right, bool(batch_invariant),
    )  # fmt: skip
    return out if lse is None else (out, lse)


class _Call(NamedTuple):
    """The op's arguments."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None
    page_offsets: Tensor | None
    sinks: Tensor | None
    k_scales: Tensor | None
    v_scales: Tensor | None
    out: Tensor
    lse: Tensor | None
    scale: float | None
    softcap: float
    k_scale: float
    v_scale: float
    left: int
    right: int
    batch_invariant: bool

    def logit_scale(self) -> float:
        return float(self.q.shape[2] ** -0.5) if self.scale is None else self.scale


def _reference(call: _Call) -> None:
    q, tokens = call.q, len(call.q)
    pages, page_size = call.k_cache.shape[:2]
    dtype = torch.promote_types(q.dtype, torch.float32)
    k_scale = KvScale(call.k_scales, call.k_scale).per_head(dtype, q.device)
    v_scale = KvScale(call.v_scales, call.v_scale).per_head(dtype, q.device)
    q_offsets = torch.arange(tokens + 1, device=q.device) if call.q_offsets is None else call.q_offsets
    starts = q_offsets.clamp(0, tokens).cummax(0).values.tolist()

    out = torch.zeros_like(call.out)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    for request, length in enumerate(call.kv_lens.tolist()):
        if call.page_offsets is None:
            table = call.page_table[request]
        else:
            first, end = call.page_offsets[request : request + 2].clamp(min=0).tolist()
            table = call.page_table[first:end]
        length = min(max(length, 0), len(table) * page_size)
        rows = slice(starts[request], starts[request + 1])
        first_position = length - (rows.stop - rows.start)

        # Keys that no query sees are never read: their pages may hold anything.
        keys = torch.arange(min(max(first_position - call.left, 0), length), length, device=q.device)
        page = table[keys // page_size].long()
        present = (page >= 0) & (page < pages)
        keys, page = keys[present], page[present]
        out[rows], lse[rows] = attend(
            q[rows].to(dtype),
            call.k_cache[page, keys % page_size].to(dtype) * k_scale,
            call.v_cache[page, keys % page_size].to(dtype) * v_scale,
            key_positions=keys - first_position,
            window=(call.left, call.right),
            scale=call.logit_scale(),
            softcap=call.softcap,
            sinks=call.sinks,
        )
    call.out.copy_(out)
    if call.lse is not None:
        call.lse.copy_(lse)


def _launch(call: _Call) -> None:
    q, out = tensors.aligned(call.q), tensors.aligned(call.out)
    tokens, heads, width = q.shape
    if tokens == 0:
        return
    head_dim = plan.head_dim_variant(width, out.shape[2])
    function, sm_count = find_launch(
        PAGED_ATTENTION,
        q.get_device(),
        dtype=tensors.dtype_name(q),
        cache_dtype=tensors.dtype_name(call.k_cache),
        head_dim=head_dim,
    )
    sizes = plan.plan_paged_launch(
        requests=call.kv_lens.shape[0],
        tokens=tokens,
        heads=heads,
        kv_heads=call.k_cache.shape[2],
        head_dim=head_dim,
        batch_invariant=call.batch_invariant,
        sm_count=sm_count,
    )
    partials = q.new_empty(sizes.partials_shape, dtype=torch.float32)
    merge_tasks = q.new_empty(sizes.merge_tasks_shape, dtype=torch.int32)
    function(
        q, call.k_cache, call.v_cache, call.page_table, call.kv_lens, call.q_offsets, call.page_offsets, call.sinks,
        call.k_scales, call.v_scales, out, call.lse, partials, merge_tasks,
        call.logit_scale(), call.softcap, call.k_scale, call.v_scale, call.left, call.right, call.batch_invariant,
        sizes.blocks, sizes.log_heads_per_step, sizes.log_team_blocks,
    )  # fmt: skip
    if out is not call.out:
        call.out.copy_(out)


_OP = define_op(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor? q_offsets, "
    "Tensor? page_offsets, Tensor? sinks, Tensor? k_scales, Tensor? v_scales, Tensor(a!) out, Tensor(b!)? lse, "
    "float? scale, float softcap, float k_scale, float v_scale, SymInt left, SymInt right, bool batch_invariant) -> ()",
    cpu=lambda *arguments: _reference(_Call(*arguments)),
    cuda=lambda *arguments: _launch(_Call(*arguments)),
)
