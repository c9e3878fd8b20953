"""FlashAttention's `attention_chunk`, `seqused_q` and `cache_leftpad`, against masks written out."""

import contextlib

import pytest
import torch

from neve.compat import flash_attn
from neve.compat import flash_attn_interface as fa3
from tests.support.batches import Batch
from tests.support.gradients import assert_gradients_match, draw_cotangents
from tests.support.graphs import no_host_sync

KEYS, QUERIES = [200, 5, 0, 64, 97], [77, 20, 3, 1, 0]
every_mask = pytest.mark.parametrize(
    ("options", "meaning"),
    [({}, {"causal": False}), ({"causal": True}, {}), ({"window_size": (9, 5)}, {"causal": False, "window": (9, 5)})],
    ids=["full", "causal", "window"],
)


def chunk_masks(batch, chunk):
    def mask(q, k):
        keys = torch.arange(len(k), device=k.device)
        return (torch.arange(len(q), device=k.device)[:, None] + len(k) - len(q)) // chunk == keys // chunk

    return list(map(mask, batch.q, batch.k))


@every_mask
@pytest.mark.parametrize("chunk", [1, 24, 64, 1000])
def test_chunks_in_every_layout(device, chunk, options, meaning):
    batch, options = Batch.random(device, KEYS, QUERIES), {**options, "attention_chunk": chunk}
    q, q_offsets, k, v, kv_offsets, kv_lens = batch.ragged(gap=3).values()
    _, k_cache, v_cache, table, *_ = batch.paged(16).values()
    with no_host_sync() if q.is_cuda else contextlib.nullcontext():
        packed = fa3.flash_attn_varlen_func(
            q, k, v, q_offsets, kv_offsets, 77, seqused_k=kv_lens, return_attn_probs=True, **options
        )
        paged = fa3.flash_attn_with_kvcache(
            q, k_cache, v_cache, cache_seqlens=kv_lens, page_table=table, cu_seqlens_q=q_offsets,
            return_softmax_lse=True, **options,
        )  # fmt: skip
    for out, lse in (packed, paged):
        batch.assert_matches(out, lse.mT, masks=chunk_masks(batch, chunk), **meaning)

    for queries in (1, 50):
        batch = Batch.random(device, [70] * 2, [queries] * 2)
        q, k, v = batch.dense().values()
        dense = fa3.flash_attn_func(q, k, v, return_attn_probs=True, **options)
        for out, lse in (dense, fa3.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **options)):
            batch.assert_matches(out, lse.mT, masks=chunk_masks(batch, chunk), **meaning)


def test_chunks_have_gradients(device):
    batch = Batch.random(device, KEYS, QUERIES)
    q, q_offsets, k, v, kv_offsets = batch.ragged().values()
    operands, cotangents = [x.requires_grad_() for x in (q, k, v)], draw_cotangents(batch)
    out = fa3.flash_attn_varlen_func(*operands, q_offsets, kv_offsets, causal=True, attention_chunk=24)
    gradients = torch.autograd.grad(out, operands, cotangents[0])
    assert_gradients_match(batch, cotangents, *gradients, masks=chunk_masks(batch, 24))


@every_mask
@pytest.mark.parametrize("chunk", [0, 24])
@pytest.mark.parametrize("is_paged", [False, True])
def test_unused_queries_are_zeros_and_move_no_mask(device, is_paged, chunk, options, meaning):
    batch, used = Batch.random(device, KEYS, QUERIES), [40, 11, 3, 0, 0]
    q, q_offsets, k, v, kv_offsets = batch.ragged().values()
    options = {**options, "seqused_q": torch.tensor(used, device=device), "attention_chunk": chunk}
    if is_paged:
        _, k, v, options["page_table"], *_ = batch.paged(16).values()
    out, lse = fa3.flash_attn_varlen_func(q, k, v, q_offsets, kv_offsets, return_attn_probs=True, **options)
    is_used = torch.cat([torch.arange(whole) < count for whole, count in zip(QUERIES, used, strict=True)])
    batch.q = [own[:count] for own, count in zip(batch.q, used, strict=True)]
    batch.assert_matches(out[is_used], lse.mT[is_used], masks=chunk_masks(batch, chunk) if chunk else None, **meaning)
    assert not out[~is_used].any()


@pytest.mark.parametrize("module", [flash_attn, fa3], ids=["2", "3"])
def test_a_caches_left_padding_is_not_read(device, module):
    batch, padding = Batch.random(device, [70] * 3, [4] * 3), [0, 5, 37]
    q, k, v = batch.dense().values()
    caches = k.new_full((2, 3, 120, *k.shape[2:]), torch.nan)
    for request, start in enumerate(padding):
        caches[:, request, start : start + 66] = torch.stack([k[request, :66], v[request, :66]])
    starts = torch.tensor(padding, device=device)
    out, lse = module.flash_attn_with_kvcache(
        q, *caches, k[:, 66:], v[:, 66:], cache_seqlens=starts + 66, cache_leftpad=starts, causal=True,
        return_softmax_lse=True,
    )  # fmt: skip
    batch.assert_matches(out, lse.mT)
