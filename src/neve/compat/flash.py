"""What FlashAttention 2 and 3, and the copies of them that engines carry, have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.batches import even_offsets, in_float8, owners, widened
from neve.compat.refusals import refuse
from neve.ops.attention.padding import pad_head_dim

WindowSize = Sequence[int] | None


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    return _attend(q, k, v, **_without_unread_descales(q, k, v, options))


def _without_unread_descales(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Only an FP8 tensor has a descale. Engines pass them beside 16-bit tensors too."""
    return options | {f"{name}_descale": None for name, x in (("q", q), ("k", k), ("v", v)) if not in_float8(x)}


def _attend(
    q: Tensor, k: Tensor, v: Tensor, *, q_offsets: Tensor | None = None, kv_offsets: Tensor | None = None,
    kv_lens: Tensor | None = None, page_table: Tensor | None = None, qv: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: WindowSize = None,
    softcap: float | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, return_lse: bool = False, out: Tensor | None = None, deterministic: bool = False,
    **options: Any,
) -> Any:  # fmt: skip
    """q is `[batch, queries, heads, D]`, or packed with `q_offsets`. `options` are neve's.

    The keys are pages if there is a table, packed if they have offsets, and otherwise dense.
    """
    scale = (q.shape[-1] + (0 if qv is None else qv.shape[-1])) ** -0.5 if softmax_scale is None else softmax_scale
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q has head dim {q.shape[-1]}, but k has {k.shape[-1]}")
    width, (q, k, v) = v.shape[-1], map(pad_head_dim, (widened(q), k, v))
    written = out if v.shape[-1] == width else None
    # A descale is for each request and KV head. The kernels take those that all requests share.
    for name, descale in (("k_scale", k_descale), ("v_scale", v_descale)):
        if descale is not None and qv is None and _is_shared(descale):
            options[name] = descale[0] if descale.dim() == 2 else descale
    for descale in (q_descale, None if "k_scale" in options else k_descale):
        q, qv = _scaled(q, descale, q_offsets), None if qv is None else _scaled(widened(qv), descale, q_offsets)
    left, right = (None if side is None or side < 0 else side for side in window_size or (None, None))
    options |= {"causal": causal, "scale": scale, "return_lse": return_lse}
    limits: dict[str, Any] = {"window": (left, right), "softcap": softcap}

    if page_table is not None and kv_lens is not None:
        results = _attend_pages(q, qv, k, v, page_table, kv_lens, q_offsets, written, limits, options)
    else:
        refuse(qv=qv)
        options["deterministic"] = deterministic
        results = _attend_unpaged(q, k, v, q_offsets, kv_offsets, kv_lens, written, limits | options)
    result, lse = results if return_lse else (results, None)
    result = result.view(*q.shape[:-1], result.shape[-1]) if result.dim() < q.dim() else result
    result = result if v.shape[-1] == width else result[..., :width]
    if v_descale is not None and "v_scale" not in options:
        result.copy_(_scaled(result, v_descale, q_offsets))
    if out is not None:
        result = out if result.data_ptr() == out.data_ptr() else out.copy_(result)
    return result if lse is None else (result, lse.view(q.shape[:-1]).mT.contiguous())


def _is_shared(descale: Tensor) -> bool:
    return descale.dim() < 2 or len(descale) == 1 or descale.stride(0) == 0


def _scaled(x: Tensor, descale: Tensor | None, q_offsets: Tensor | None) -> Tensor:
    if descale is None:
        return x
    factors = torch.atleast_2d(descale)
    if q_offsets is None:
        factors = factors[:, None]
    elif len(factors) > 1:
        factors = factors[owners(q_offsets, len(x))[0]]
    in_groups: Tensor = x.unflatten(-2, (factors.shape[-1], -1))
    return torch.mul(in_groups, factors[..., None, None]).to(x.dtype).flatten(-3, -2)


def _attend_pages(
    q: Tensor, qv: Tensor | None, k: Tensor, v: Tensor, page_table: Tensor, kv_lens: Tensor, q_offsets: Tensor | None,
    out: Tensor | None, limits: dict[str, Any], options: dict[str, Any],
) -> Any:  # fmt: skip
    if q_offsets is None:
        if q.shape[1] != 1:
            q_offsets, options["max_q_len"] = even_offsets(len(q), q.shape[1], q.device), q.shape[1]
        q, qv, out = q.flatten(0, 1), None if qv is None else qv.flatten(0, 1), None
    if qv is None:
        return neve.paged_attention(q, k, v, page_table, kv_lens, q_offsets=q_offsets, out=out, **limits, **options)
    # With `qv` the values are the latent part of the keys, and `k` is the RoPE part.
    options.pop("max_q_len", None)
    refuse(
        window_size=limits["window"] != (None, None), softcap=limits["softcap"], sinks=options.pop("sinks", None),
        **{"qv with several KV heads": k.shape[2] != 1},
    )  # fmt: skip
    return neve.mla_attention(
        qv, q, v[:, :, 0], k[:, :, 0], page_table, kv_lens, q_offsets=q_offsets, out=out, **options
    )


def _attend_unpaged(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor | None, kv_offsets: Tensor | None, kv_lens: Tensor | None,
    out: Tensor | None, options: dict[str, Any],
) -> Any:  # fmt: skip
    k, v = widened(k, q.dtype), widened(v, q.dtype)
    if q_offsets is None:
        return neve.attention(q, k, v, out=out, **options)
    if kv_offsets is None:
        raise ValueError("cu_seqlens_k is needed for keys that are not in pages")
    return neve.ragged_attention(q, k, v, q_offsets, kv_offsets, kv_lens=kv_lens, out=out, **options)


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None, seqused_k: Tensor | None,
    page_table: Tensor | None, max_seqlen_q: int | Tensor | None, **options: Any,
) -> Any:  # fmt: skip
    if page_table is not None and seqused_k is None:
        if cu_seqlens_k is None:
            raise ValueError("keys in pages need one of cu_seqlens_k and seqused_k")
        seqused_k = cu_seqlens_k.diff()
    return attend(
        q, k, v, q_offsets=cu_seqlens_q, kv_offsets=cu_seqlens_k, kv_lens=seqused_k, page_table=page_table,
        max_q_len=_hint(max_seqlen_q), **options,
    )  # fmt: skip


def _hint(max_seqlen_q: int | Tensor | None) -> int | None:
    """One on the device is not worth waiting for."""
    return None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q


def attend_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, *,
    cache_seqlens: int | Tensor | None, cache_batch_idx: Tensor | None, page_table: Tensor | None,
    rotary_cos: Tensor | None, rotary_sin: Tensor | None, rotary_interleaved: bool, causal: bool,
    window_size: WindowSize, rotary_seqlens: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, **options: Any,
) -> Any:  # fmt: skip
    """Given new keys, first rotates them and q, and writes them from `cache_seqlens` on."""
    requests = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    options = _without_unread_descales(q, k_cache, v_cache, options)
    if cache_batch_idx is not None and cache_batch_idx.shape != (requests,):
        raise ValueError(f"cache_batch_idx must have shape [{requests}], not {list(cache_batch_idx.shape)}")
    if page_table is None:  # Each request's cache is one page.
        if cache_batch_idx is None and requests > len(k_cache):
            raise ValueError(f"q has {requests} requests, but k_cache holds only {len(k_cache)}")
        page_table = (torch.arange(requests, device=q.device) if cache_batch_idx is None else cache_batch_idx)[:, None]
    elif cache_batch_idx is not None:
        page_table = page_table[cache_batch_idx]
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k and v, and rotary_cos and rotary_sin, must be given in pairs")
    if (k is not None and cache_seqlens is None) or (k is None and rotary_cos is not None):
        raise ValueError("rotary_cos needs k and v, which need cache_seqlens")
    room = page_table.shape[1] * k_cache.shape[1]
    # Lengths on the device are not waited for, so the least that they can be is what is checked.
    least = 0 if cache_seqlens is None or isinstance(cache_seqlens, Tensor) else cache_seqlens
    new = 0 if k is None or cu_seqlens_k_new is not None else k.shape[1]
    if not 0 <= least <= room - new:
        raise ValueError(f"cache_seqlens is {least} and k has {new} new tokens, but a request's cache holds {room}")
    if rotary_cos is not None:
        queries = q.shape[1] if cu_seqlens_q is None and _queries_advance(causal, window_size) else 0
        check_rotary_rows("rotary_cos", rotary_cos, (least if rotary_seqlens is None else 0) + max(new, queries))
    if not isinstance(cache_seqlens, Tensor):
        length = room if cache_seqlens is None else cache_seqlens
        cache_seqlens = torch.full((requests,), length, dtype=torch.int32, device=q.device)

    if k is not None and v is not None:
        k, v = widened(k), widened(v)
        of_keys, places = _tokens(k, cu_seqlens_k_new)
        if rotary_cos is not None and rotary_sin is not None:
            starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
            of_queries, query_places = _tokens(q, cu_seqlens_q)
            in_order = _queries_advance(causal, window_size)
            angles = rotary_cos, rotary_sin, rotary_interleaved
            q = _rotated(widened(q), starts[of_queries] + query_places * in_order, *angles)
            k = _rotated(k, starts[of_keys] + places, *angles)
        slots = _slots(page_table, of_keys, cache_seqlens[of_keys] + places, k_cache.shape[1])
        added = k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff()
        if isinstance(added, Tensor):
            slots = slots.masked_fill(places >= added[of_keys], -1)
        _append(k_cache, v_cache, k.flatten(0, -3), v.flatten(0, -3), slots)
        cache_seqlens = cache_seqlens + added
    return _attend(
        q, k_cache, v_cache, q_offsets=cu_seqlens_q, kv_lens=cache_seqlens, page_table=page_table, causal=causal,
        window_size=window_size, max_q_len=_hint(max_seqlen_q), **options,
    )  # fmt: skip


def check_rotary_rows(name: str, cos: Tensor, needed: int) -> None:
    if needed > len(cos):
        raise ValueError(f"{name} has {len(cos)} rows, but the tokens reach position {needed - 1}")


def _queries_advance(causal: bool, window_size: WindowSize) -> bool:
    """Queries that see all the keys all stand at the first new position."""
    return causal or max(window_size or (-1,)) >= 0


def _append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """Caches with a head dim that the kernel does not take are written through a copy."""
    if (k.shape[-1], v.shape[-1]) != (k_cache.shape[-1], v_cache.shape[-1]):
        raise ValueError(f"k and v must have the caches' head dims, {k_cache.shape[-1]} and {v_cache.shape[-1]}")
    padded = pad_head_dim(k_cache), pad_head_dim(v_cache)
    neve.append_kv_(*padded, pad_head_dim(k), pad_head_dim(v), slots)
    for cache, written in zip((k_cache, v_cache), padded, strict=True):
        if written is not cache:
            cache.copy_(written[..., : cache.shape[-1]])


def _tokens(x: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    if offsets is not None:
        return owners(offsets, len(x))
    flat = torch.arange(x.shape[0] * x.shape[1], device=x.device)
    return flat // x.shape[1], flat % x.shape[1]


def _slots(page_table: Tensor, requests: Tensor, positions: Tensor, page_size: int) -> Tensor:
    columns = positions // page_size
    inside = columns.clamp(0, page_table.shape[1] - 1)
    return (page_table[requests, inside].long() * page_size + positions % page_size).masked_fill(inside != columns, -1)


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """A copy of x, dense or packed, with a position for each of its tokens."""
    x = x.clone(memory_format=torch.contiguous_format)
    neve.rope_(x.flatten(0, -3), None, cos, sin, positions=positions, interleaved=interleaved)
    return x
