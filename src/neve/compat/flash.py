"""What FlashAttention 2 and 3, and the copies of them that engines carry, have in common."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import neve
from neve.compat.batches import even_offsets, in_float8, owners, slots_of, widened
from neve.compat.flash_pieces import cut_into_pieces, pages_from
from neve.compat.inference import for_inference
from neve.compat.refusals import refuse
from neve.ops.attention.adapting import pad_head_dim

WindowSize = Sequence[int] | Tensor | None
# Those that `mla_attention` has kernels for. Others are joined into keys, which copies the cache.
_LATENT_DIMS = (64, 512)


class _Batch(NamedTuple):
    """q is `[batch, queries, heads, D]`, or packed with `q_offsets`.

    The keys are pages if there is a table, packed if they have offsets, and otherwise dense.
    """

    q: Tensor
    qv: Tensor | None
    k: Tensor
    v: Tensor
    q_offsets: Any
    kv_offsets: Any
    kv_lens: Any
    page_table: Any
    out: Tensor | None

    def with_packed_queries(self) -> "_Batch":
        if self.q_offsets is not None:
            return self
        q, qv, out = self.q, self.qv, self.out
        return self._replace(
            q=q.flatten(0, 1), qv=None if qv is None else qv.flatten(0, 1),
            q_offsets=None if q.shape[1] == 1 else even_offsets(len(q), q.shape[1], q.device),
            out=out.flatten(0, 1) if out is not None and out.is_contiguous() else None,
        )  # fmt: skip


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
    attention_chunk: int | None = 0, seqused_q: Tensor | None = None, **options: Any,
) -> Any:  # fmt: skip
    """The tensors are as in `_Batch`, and `options` are neve's."""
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
    options |= {"causal": causal, "scale": scale, "return_lse": return_lse}
    limits: dict[str, Any] = {"window": window_sides(window_size), "softcap": softcap}

    batch = _Batch(q, qv, k, v, q_offsets, kv_offsets, kv_lens, page_table, written)
    if (chunk := max(int(attention_chunk or 0), 0)) or seqused_q is not None:
        batch = _in_pieces(batch, chunk, seqused_q, options.get("max_q_len"))
    if page_table is not None:
        results = _attend_pages(batch, limits, options)
    else:
        results = _attend_unpaged(batch, limits | options | {"deterministic": deterministic})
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


def window_sides(window_size: WindowSize) -> tuple[int | None, ...]:
    sides = (None, None) if window_size is None else window_size
    return tuple(None if side is None or side < 0 else int(side) for side in sides)


def _in_pieces(batch: _Batch, chunk: int, q_lens: Tensor | None, most_queries: int | None) -> _Batch:
    k, v, kv_offsets, device = batch.k, batch.v, batch.kv_offsets, batch.q.device
    if batch.q_offsets is None:
        requests, most_queries = batch.q.shape[:2]
        batch = batch.with_packed_queries()._replace(q_offsets=even_offsets(requests, most_queries, device))
    if batch.page_table is None and k.dim() == 4:
        k, v, kv_offsets = k.flatten(0, 1), v.flatten(0, 1), even_offsets(len(k), k.shape[1], device)
    kv_lens = kv_offsets.diff() if batch.kv_lens is None else batch.kv_lens
    pieces = cut_into_pieces(batch.q_offsets, q_lens, kv_lens, chunk, most_queries or len(batch.q))
    batch = batch._replace(q_offsets=pieces.q_offsets, kv_lens=pieces.kv_lens)
    if batch.page_table is None:
        return batch._replace(k=k, v=v, kv_offsets=pieces.kv_offsets(kv_offsets))
    page_table, k, v = pieces.pages(batch.page_table, k, v, chunk)
    return batch._replace(k=k, v=v, page_table=page_table)


def _attend_pages(batch: _Batch, limits: dict[str, Any], options: dict[str, Any]) -> Any:
    if batch.q_offsets is None:
        options["max_q_len"] = batch.q.shape[1]
    q, qv, k, v, q_offsets, _, kv_lens, page_table, out = batch.with_packed_queries()
    if qv is not None and (k.shape[-1], v.shape[-1]) != _LATENT_DIMS:
        q, k, qv = torch.cat([q, widened(qv)], -1), torch.cat([k, v], -1), None
    if qv is None:
        return neve.paged_attention(q, k, v, page_table, kv_lens, q_offsets=q_offsets, out=out, **limits, **options)

    # With `qv` the values are the latent part of the keys, and `k` is the RoPE part.
    options.pop("max_q_len", None)
    sinks, kv_heads = options.pop("sinks", None), k.shape[2]
    refuse(window_size=limits["window"] != (None, None), softcap=limits["softcap"])
    attend: Any = functools.partial(neve.mla_attention, page_table=page_table, kv_lens=kv_lens, q_offsets=q_offsets)
    if kv_heads == 1 and sinks is None:
        return attend(qv, q, v[:, :, 0], k[:, :, 0], out=out, **options)
    groups = zip(qv.chunk(kv_heads, 1), q.chunk(kv_heads, 1), v.unbind(2), k.unbind(2), strict=True)
    results = [attend(*group, **options | {"return_lse": True}) for group in groups]
    result, lse = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
    if sinks is not None:
        with_sinks = lse.logaddexp(sinks.float())
        result, lse = result.mul_((lse - with_sinks).exp().nan_to_num(0.0)[..., None]), with_sinks
    return (result, lse) if options["return_lse"] else result


def _attend_unpaged(batch: _Batch, options: dict[str, Any]) -> Any:
    q, qv, k, v, q_offsets, kv_offsets, kv_lens, _, out = batch
    k, v = widened(k, q.dtype), widened(v, q.dtype)
    if qv is not None:
        q, k = torch.cat([q, widened(qv)], -1), torch.cat([k, v], -1)
    if q_offsets is None:
        return neve.attention(q, k, v, out=out, **options)
    return neve.ragged_attention(q, k, v, q_offsets, kv_offsets, kv_lens=kv_lens, out=out, **options)


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None, seqused_k: Tensor | None,
    page_table: Tensor | None, max_seqlen_q: int | Tensor | None, **options: Any,
) -> Any:  # fmt: skip
    if page_table is None and cu_seqlens_k is None:
        raise ValueError("cu_seqlens_k is needed for keys that are not in pages")
    if page_table is not None and seqused_k is None:
        if cu_seqlens_k is None:
            raise ValueError("keys in pages need one of cu_seqlens_k and seqused_k")
        seqused_k = cu_seqlens_k.diff()
    return (attend if page_table is None else for_inference(attend))(
        q, k, v, q_offsets=cu_seqlens_q, kv_offsets=cu_seqlens_k, kv_lens=seqused_k, page_table=page_table,
        max_q_len=_hint(max_seqlen_q), **options,
    )  # fmt: skip


def _hint(max_seqlen_q: int | Tensor | None) -> int | None:
    """One on the device is not worth waiting for."""
    return None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q


@for_inference
def attend_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, *,
    cache_seqlens: int | Tensor | None, cache_batch_idx: Tensor | None, page_table: Tensor | None,
    rotary_cos: Tensor | None, rotary_sin: Tensor | None, rotary_interleaved: bool, causal: bool,
    window_size: WindowSize, rotary_seqlens: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, cache_leftpad: Tensor | None = None,
    **options: Any,
) -> Any:  # fmt: skip
    """Given new keys, first rotates them and q, and writes them from `cache_seqlens` on."""
    requests = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    options = _without_unread_descales(q, k_cache, v_cache, options)
    queries_advance = causal or window_sides(window_size) != (None, None) or bool(options.get("attention_chunk"))
    for name, indices in (("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad)):
        if indices is not None and indices.shape != (requests,):
            raise ValueError(f"{name} must have shape [{requests}], not {list(indices.shape)}")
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
        queries = q.shape[1] if cu_seqlens_q is None and queries_advance else 0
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
            # Queries that see all the keys all stand at the first new position.
            angles = widened(rotary_cos), widened(rotary_sin), rotary_interleaved
            q = _rotated(widened(q), starts[of_queries] + query_places * queries_advance, *angles)
            k = _rotated(k, starts[of_keys] + places, *angles)
        slots = slots_of(page_table, of_keys, cache_seqlens[of_keys] + places, k_cache.shape[1])
        added = k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff()
        if isinstance(added, Tensor):
            slots = slots.masked_fill(places >= added[of_keys], -1)
        _append(k_cache, v_cache, k.flatten(0, -3), v.flatten(0, -3), slots)
        cache_seqlens = cache_seqlens + added
    if cache_leftpad is not None:
        page_table, k_cache, v_cache = pages_from(cache_leftpad[:, None], page_table, k_cache, v_cache, page_size=1)
        cache_seqlens = (cache_seqlens - cache_leftpad).clamp(min=0)
    return _attend(
        q, k_cache, v_cache, q_offsets=cu_seqlens_q, kv_lens=cache_seqlens, page_table=page_table, causal=causal,
        window_size=window_size, max_q_len=_hint(max_seqlen_q), **options,
    )  # fmt: skip


def check_rotary_rows(name: str, cos: Tensor, needed: int) -> None:
    if needed > len(cos):
        raise ValueError(f"{name} has {len(cos)} rows, but the tokens reach position {needed - 1}")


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


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """A copy of x, dense or packed, with a position for each of its tokens."""
    x = x.clone(memory_format=torch.contiguous_format)
    neve.rope_(x.flatten(0, -3), None, cos, sin, positions=positions, interleaved=interleaved)
    return x
