"""`flashinfer.page`"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import neve
from neve.compat.batches import look_up, owners, widened
from neve.compat.flashinfer.attend import KvCache, split_cache


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    return kv_last_page_len.add((kv_indptr.diff() - 1).clamp(min=0), alpha=page_size)


def get_batch_indices_positions(
    append_indptr: Tensor, seq_lens: Tensor, nnz: int, batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    requests, places = owners(append_indptr, nnz)
    places = places + (seq_lens - append_indptr.diff())[requests]
    return (
        requests.int() if batch_indices is None else batch_indices.copy_(requests),
        places.int() if positions is None else positions.copy_(places),
    )


def append_paged_kv_cache(
    append_key: Tensor, append_value: Tensor, batch_indices: Tensor, positions: Tensor, paged_kv_cache: KvCache,
    kv_indices: Tensor, kv_indptr: Tensor, kv_last_page_len: Tensor, kv_layout: str = "NHD",
) -> None:  # fmt: skip
    k_cache, v_cache = split_cache(paged_kv_cache, kv_layout)
    slots = _slots(batch_indices, positions, kv_indices, kv_indptr, k_cache.shape[1])
    neve.append_kv_(k_cache, v_cache, widened(append_key), widened(append_value), slots)


def _slots(requests: Tensor, positions: Tensor, kv_indices: Tensor, kv_indptr: Tensor, page_size: int) -> Tensor:
    first, end = look_up(kv_indptr[:-1], requests), look_up(kv_indptr[1:], requests)
    entries = first + positions // page_size
    pages = look_up(kv_indices, entries.masked_fill((entries < first) | (entries >= end), -1))
    return pages.long() * page_size + positions % page_size


def append_paged_mla_kv_cache(
    append_ckv: Tensor, append_kpe: Tensor, batch_indices: Tensor, positions: Tensor, ckv_cache: Tensor,
    kpe_cache: Tensor, kv_indices: Tensor, kv_indptr: Tensor, kv_last_page_len: Tensor,
) -> None:  # fmt: skip
    append_paged_kv_cache(
        append_ckv[:, None], append_kpe[:, None], batch_indices, positions,
        (ckv_cache[:, :, None], kpe_cache[:, :, None]), kv_indices, kv_indptr, kv_last_page_len,
    )  # fmt: skip


def nvfp4_quantize_append_paged_kv_cache(
    append_key: Tensor, append_value: Tensor, batch_indices: Tensor, positions: Tensor, paged_kv_cache: KvCache,
    kv_cache_sf: KvCache, kv_indices: Tensor, kv_indptr: Tensor, kv_last_page_len: Tensor, k_scale: float,
    v_scale: float, kv_layout: str = "NHD",
) -> None:  # fmt: skip
    page_size = split_cache(paged_kv_cache, kv_layout)[0].shape[1]
    slots = _slots(batch_indices, positions, kv_indices, kv_indptr, page_size)
    nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
        append_key, append_value, slots, paged_kv_cache, kv_cache_sf, k_scale, v_scale, kv_layout
    )


def nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
    append_key: Tensor, append_value: Tensor, slot_mapping: Tensor, paged_kv_cache: KvCache, kv_cache_sf: KvCache,
    k_scale: float | Tensor, v_scale: float | Tensor, kv_layout: str = "NHD",
) -> None:  # fmt: skip
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if not isinstance(scale, Tensor) and not 0 < scale < math.inf:
            raise ValueError(f"{name} must be a positive finite global decode scale, not {scale}")
    if not len(slot_mapping):
        return
    caches = split_cache(paged_kv_cache, kv_layout), split_cache(kv_cache_sf, kv_layout)
    write = _byte_writer(slot_mapping, *caches[0][0].shape[:2])
    for x, scale, codes, block_scales in zip((append_key, append_value), (k_scale, v_scale), *caches, strict=True):
        scale = scale.to(x.device, torch.float32).reshape(()) if isinstance(scale, Tensor) else scale
        quantized = neve.quantize(x[: len(slot_mapping)], "nvfp4", scale=scale)
        write(codes, quantized.data)
        write(block_scales, quantized.scale)


def _byte_writer(slots: Tensor, pages: int, page_size: int) -> Callable[[Tensor, Tensor], None]:
    """Rows whose slot is outside the cache repeat another's write, since dropping them would wait for the device."""
    is_inside = (slots >= 0) & (slots < pages * page_size)
    chosen = torch.arange(len(slots), device=slots.device).where(is_inside, is_inside.int().argmax())
    has_any = is_inside.any()
    slots = slots[chosen] * has_any
    places = slots // page_size, slots % page_size

    def write(cache: Tensor, rows: Tensor) -> None:
        cache, rows = cache.view(torch.uint8), rows.view(torch.uint8)
        cache[places] = rows[chosen].where(has_any, cache[0, 0])

    return write
