"""`flashinfer.page`"""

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
    page_size = k_cache.shape[1]
    first, end = look_up(kv_indptr[:-1], batch_indices), look_up(kv_indptr[1:], batch_indices)
    entries = first + positions // page_size
    pages = look_up(kv_indices, entries.masked_fill((entries < first) | (entries >= end), -1))
    slots = pages.long() * page_size + positions % page_size
    neve.append_kv_(k_cache, v_cache, widened(append_key), widened(append_value), slots)


def append_paged_mla_kv_cache(
    append_ckv: Tensor, append_kpe: Tensor, batch_indices: Tensor, positions: Tensor, ckv_cache: Tensor,
    kpe_cache: Tensor, kv_indices: Tensor, kv_indptr: Tensor, kv_last_page_len: Tensor,
) -> None:  # fmt: skip
    append_paged_kv_cache(
        append_ckv[:, None], append_kpe[:, None], batch_indices, positions,
        (ckv_cache[:, :, None], kpe_cache[:, :, None]), kv_indices, kv_indptr, kv_last_page_len,
    )  # fmt: skip
