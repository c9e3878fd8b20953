"""Against the oracle of neve's own attention tests, which knows nothing of layouts."""

import contextlib
import functools
import math

import numpy as np
import pytest
import torch

import neve
from neve.compat import flashinfer
from tests.support.accuracy import assert_within_bound
from tests.support.batches import Batch, dense_attention, offsets
from tests.support.graphs import capture, no_host_sync
from tests.support.memory import assert_same_bits
from tests.support.peer_attention import as_nvfp4, assert_matches_rotated

LN2, E4M3 = math.log(2), torch.float8_e4m3fn
LENGTHS = [54, 1, 300, 16]
# FlashInfer's keywords, and what they mean to the oracle.
OPTIONS = [
    ({}, {}),
    ({"window_left": 13, "sm_scale": 0.05}, {"window": (13, None), "scale": 0.05}),
    ({"logits_soft_cap": 2.0}, {"softcap": 2.0}),
]
every_option = pytest.mark.parametrize(("options", "meaning"), OPTIONS, ids=["plain", "window", "cap"])
every_layout = pytest.mark.parametrize("layout", ["NHD", "HND"])


def workspace(device):
    return torch.full((64,), 0x7F, dtype=torch.uint8, device=device)


def stored(x, layout):
    return x.transpose(-3, -2).contiguous() if layout == "HND" else x


def pages_of(batch, page_size=16, layout="NHD", pages=0):
    """The cache as one tensor, and the arguments of a decoding plan."""
    paged = batch.paged(page_size, flat=True, pages=pages)
    cache = stored(torch.stack([paged["k_cache"], paged["v_cache"]], 1), layout)
    indices = paged["page_offsets"], paged["page_table"], (paged["kv_lens"] - 1) % page_size + 1
    return cache, (*indices, batch.q[0].shape[1], *batch.k[0].shape[1:], page_size)


def q_offsets(batch, device="cpu"):
    return offsets(map(len, batch.q), device)


def check(batch, results, **meaning):
    out, lse = results
    batch.assert_matches(out, lse * LN2, **meaning)


@every_option
@every_layout
def test_one_request(device, layout, options, meaning):
    for queries, causal in ((1, True), (37, True), (250, False)):
        batch = Batch.random(device, [199], [queries])
        q, k, v = batch.q[0], stored(batch.k[0], layout), stored(batch.v[0], layout)
        results = flashinfer.single_prefill_with_kv_cache_return_lse(
            q, k, v, causal=causal, kv_layout=layout, **options
        )
        check(batch, results, causal=causal, **meaning)
        if queries == 1:
            out, lse = flashinfer.single_decode_with_kv_cache(q[0], k, v, layout, return_lse=True, **options)
            check(batch, (out[None], lse[None]), **meaning)


def test_one_request_without_keys(device):
    batch = Batch.random(device, [0])
    out, lse = flashinfer.single_decode_with_kv_cache(batch.q[0][0], batch.k[0], batch.v[0], return_lse=True)
    assert (out == 0).all() and lse.isneginf().all()


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)
def test_one_request_with_masks_and_scales(device, cache_dtype):
    batch = Batch.random(device, [45], [21], cache_dtype=cache_dtype)
    mask, per_head = torch.rand(21, 45) < 0.5, torch.tensor([0.5, 2.0], device=device)
    packed = torch.from_numpy(np.packbits(mask.numpy(), bitorder="little")).to(device)
    for given in ({"custom_mask": mask.to(device)}, {"packed_custom_mask": packed}):
        results = flashinfer.single_prefill_with_kv_cache(
            *batch.q, *batch.k, *batch.v, causal=True, return_lse=True, scale_k=per_head, v_scale=0.25, **given
        )
        check(batch, results, causal=False, masks=[mask.to(device)], k_scale=per_head, v_scale=0.25)


def test_queries_in_fp8(device):
    batch = Batch.random(device, [70], [33], dtype=torch.float16, cache_dtype=E4M3)
    codes, scale_q = batch.q[0].to(E4M3), 2.0 ** torch.arange(-4, 4, device=device)
    batch.q[0] = (codes.float() * scale_q[:, None] / 16).half()
    results = flashinfer.single_prefill_with_kv_cache(
        codes, *batch.k, *batch.v, scale_q / 16, o_dtype=torch.float16, causal=True, return_lse=True
    )
    assert results[0].dtype == torch.float16
    check(batch, results)


@every_option
@every_layout
@pytest.mark.parametrize(("page_size", "queries"), [(1, 1), (16, 1), (8, 3)])
def test_decoding(device, layout, page_size, queries, options, meaning):
    batch = Batch.random(device, LENGTHS, [queries] * 4)
    cache, plan = pages_of(batch, page_size, layout)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device), layout)
    wrapper.plan(*plan, q_data_type="bfloat16", q_len_per_req=queries, **options)
    check(batch, wrapper.run(torch.cat(batch.q), cache, return_lse=True), **meaning)


def test_decoding_as_vllm_calls_it(device):
    """By keyword, with offsets on the host, and with K and V as halves of one tensor."""
    batch = Batch.random(device, LENGTHS, cache_dtype=E4M3)
    cache, (indptr, indices, last, *_) = pages_of(batch)
    halves = torch.cat(cache.unbind(1), -1).chunk(2, -1)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device), "NHD", backend="fa2")
    wrapper.plan(
        indptr=indptr.cpu(), indices=indices, last_page_len=last.cpu(), num_qo_heads=8, num_kv_heads=2, head_dim=128,
        page_size=16, pos_encoding_mode="NONE", sm_scale=0.1, window_left=-1, logits_soft_cap=None,
        q_data_type=torch.bfloat16, kv_data_type=E4M3, o_data_type=torch.bfloat16, seq_lens=torch.tensor(LENGTHS),
        block_tables=None, fixed_split_size=-1, disable_split_kv=False, non_blocking=True,
    )  # fmt: skip
    assert (wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale) == (-1, 0.0, 0.1)
    q, sinks = torch.cat(batch.q), torch.randn(8, device=device)
    out, lse = torch.empty_like(q), torch.empty(4, 8, device=device)
    assert wrapper.run(q, halves, q_scale=0.5, k_scale=1.5, v_scale=2.0, out=out, lse=lse, sinks=sinks) is out
    check(batch, (out, lse), scale=0.05, k_scale=1.5, v_scale=2.0, sinks=sinks)


@every_option
@pytest.mark.parametrize("causal", [False, True])
def test_prompts(device, causal, options, meaning):
    batch = Batch.random(device, LENGTHS, [20, 1, 150, 0])
    cache, plan = pages_of(batch, layout="HND")
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(device), "HND")
    paged.plan(q_offsets(batch), *plan, causal=causal, **options)
    check(batch, paged.run_return_lse(torch.cat(batch.q), cache.unbind(1)), causal=causal, **meaning)

    for batch in (batch, Batch.random(device, LENGTHS, [20, 1, 150, 0], cache_dtype=E4M3)):  # noqa: B020
        ragged, given = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(device), "HND"), batch.ragged()
        ragged.plan(given["q_offsets"], given["kv_offsets"], 8, 2, 128, causal=causal, **options)
        out, lse = ragged.run(
            given["q"], stored(given["k"], "HND"), stored(given["v"], "HND"), return_lse=True, lse_base="ln",
            lse_layout="HN",
        )  # fmt: skip
        batch.assert_matches(out, lse.T, causal=causal, **meaning)


@pytest.mark.parametrize("packed", [False, True])
def test_custom_masks_replace_causal(device, packed):
    batch = Batch.random(device, [54, 3, 70], [5, 3, 9])
    masks = [torch.rand(len(q), len(k)) < 0.6 for q, k in zip(batch.q, batch.k, strict=True)]
    given = {"custom_mask": torch.cat([mask.flatten() for mask in masks]).to(device), "causal": True}
    if packed:
        rows = [np.packbits(mask.numpy(), bitorder="little") for mask in masks]
        given = {"packed_custom_mask": torch.from_numpy(np.concatenate(rows)).to(device), "causal": True}
    meaning = {"masks": [mask.to(device) for mask in masks], "causal": False}
    (cache, plan), rows = pages_of(batch), batch.ragged()
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(device))
    paged.plan(q_offsets(batch), *plan, **given)
    check(batch, paged.run_return_lse(rows["q"], cache), **meaning)
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(device))
    ragged.plan(rows["q_offsets"], rows["kv_offsets"], 8, 2, 128, **given)
    check(batch, ragged.run_return_lse(rows["q"], rows["k"], rows["v"]), **meaning)
    paged.plan(q_offsets(batch), *plan, causal=True)
    check(batch, paged.run_return_lse(rows["q"], cache))


def test_extending_as_sglang_does(device):
    """The old names, options at forward time, token buffers, and a merge with a prefix that may be empty."""
    new = [7, 1, 40, 16]
    batch = Batch.random(device, LENGTHS, new)
    parts = [[x[: len(x) - n] for x, n in zip(side, new, strict=True)] for side in (batch.k, batch.v)]
    cache, plan = pages_of(Batch(batch.q, *parts), page_size=1)
    q, (k, v) = torch.cat(batch.q), ([x[-n:] for x, n in zip(side, new, strict=True)] for side in (batch.k, batch.v))
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(device), "NHD")
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(device), "NHD", backend="fa2")
    ragged.begin_forward(q_offsets(batch, device), q_offsets(batch, device), 8, 2, 128, q_data_type=q.dtype)
    paged.begin_forward(q_offsets(batch, device), *plan, causal=True, window_left=2, token_pos_in_items_len=0)
    options = {"sm_scale": 0.07, "logits_soft_cap": 5.0}
    own = ragged.forward_return_lse(q, torch.cat(k), torch.cat(v), causal=True, **options)
    prefix = paged.forward_return_lse(q, (cache[:, 0, 0], cache[:, 1, 0]), causal=False, **options)
    check(batch, flashinfer.cascade.merge_state(*own, *prefix), scale=0.07, softcap=5.0)

    batch = Batch.random(device, LENGTHS)
    (cache, plan), decode = pages_of(batch, 1), flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device))
    decode.begin_forward(*plan, data_type=q.dtype)
    results = decode.forward_return_lse(torch.cat(batch.q), cache[:, :, 0], **options, k_scale=0.5, v_scale=None)
    check(batch, results, scale=0.07, softcap=5.0, k_scale=0.5)


def test_rope_inside_attention(device):
    batch = Batch.random(device, LENGTHS, dtype=torch.float16)
    (cache, plan), wrapper = pages_of(batch), flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device))
    wrapper.plan(*plan, "ROPE_LLAMA")
    assert_matches_rotated(batch, wrapper.run(torch.cat(batch.q), cache), 1e4, 1.0)
    batch, options = Batch.random(device, [90], [40]), {"rope_theta": 5e5, "rope_scale": 2.0}
    out = flashinfer.single_prefill_with_kv_cache(
        *batch.q, *batch.k, *batch.v, causal=True, pos_encoding_mode="ROPE_LLAMA", **options
    )
    assert_matches_rotated(batch, out, 5e5, 2.0)


def test_alibi(device):
    batch = Batch.random(device, [90], [40], heads=(6, 2))
    request, slopes = (*batch.q, *batch.k, *batch.v), 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3], device=device)
    out = flashinfer.single_prefill_with_kv_cache(*request, causal=True, pos_encoding_mode="ALIBI")
    assert_within_bound(
        out, *(dense_attention(*request, x, alibi_slopes=slopes)[0] for x in (torch.float64, out.dtype))
    )
    q, k, v = (x.double().transpose(0, 1).repeat_interleave(6 // x.shape[1], 0) for x in request)
    distances = torch.arange(90, device=device) - torch.arange(40, device=device)[:, None]
    logits = q @ k.mT / math.sqrt(q.shape[-1]) + slopes[:, None, None] * distances
    out, lse = flashinfer.single_prefill_with_kv_cache_return_lse(*request, pos_encoding_mode="ALIBI")
    rounded = logits.softmax(-1).to(out.dtype) @ v.to(out.dtype)
    assert_within_bound(out.transpose(0, 1), logits.softmax(-1) @ v, rounded)
    torch.testing.assert_close(lse.T.double() * LN2, logits.logsumexp(-1), atol=1e-3, rtol=0)
    with pytest.raises(neve.UnsupportedError, match="ALIBI"):
        flashinfer.single_prefill_with_kv_cache(*request, pos_encoding_mode="ALIBI", logits_soft_cap=30)


@every_layout
def test_nvfp4_caches(device, layout):
    batch = Batch.random(device, LENGTHS)
    given = as_nvfp4(batch)
    cache, scales = (
        stored(torch.stack([given[f"{side}_{part}"].view(torch.uint8) for side in "kv"], 1), layout)
        for part in ("cache", "block_scales")
    )
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device), layout)
    wrapper.plan(*pages_of(batch)[1], kv_data_type=torch.uint8)
    check(batch, wrapper.run_return_lse(given["q"], cache, kv_cache_sf=scales, k_scale=0.5), k_scale=0.5)

    batch = Batch.random(device, [50], [9])
    given = as_nvfp4(batch, 50)
    names = ("k_cache", "v_cache", "k_block_scales", "v_block_scales")
    k, v, *scales = (stored(given[name][given["page_table"][0, 0]], layout) for name in names)
    options = {"causal": True, "kv_layout": layout, "kv_cache_sf": tuple(scales)}
    check(batch, flashinfer.single_prefill_with_kv_cache_return_lse(given["q"], k, v, **options))


@pytest.mark.parametrize("slots", [[-1, 7, 0, 12, 5], [-1, 99]], ids=["some", "none"])
def test_appending_to_an_nvfp4_cache(device, slots):
    k, v = torch.randn(2, 6, 2, 32, dtype=torch.bfloat16, device=device)
    codes = torch.full((3, 2, 2, 4, 16), 0x22, dtype=torch.uint8, device=device)
    scales = torch.ones(3, 2, 2, 4, 2, device=device).to(E4M3)
    given, v_scale = torch.tensor(slots, device=device), torch.ones(1, device=device)
    with no_host_sync() if k.is_cuda else contextlib.nullcontext():
        flashinfer.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
            k, v, given, codes, scales, 0.5, v_scale, "HND"
        )
    for side, (x, scale) in enumerate([(k, 0.5), (v, 1.0)]):
        stored_codes, stored_scales = (part[:, side].transpose(1, 2).flatten(0, 1) for part in (codes, scales))
        nibbles = torch.stack([stored_codes & 15, stored_codes >> 4], -1).flatten(-2).long()
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)[nibbles & 7]
        values = magnitudes * (1 - 2 * (nibbles >> 3)) * stored_scales.float().repeat_interleave(16, -1) * scale
        for slot, row in enumerate(values):
            if slot in slots:
                assert (row - x[slots.index(slot)]).norm() < 0.15 * row.norm()
            else:
                assert (row == scale).all()


@pytest.mark.parametrize("has_mask", [False, True])
def test_block_sparse_attention(device, has_mask):
    batch = Batch.random(device, [24], [11])
    blocks = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 1]], dtype=torch.bool, device=device)
    inside = torch.rand(3, 3, 4, 8, device=device) < (0.6 if has_mask else 2)
    wrapper = flashinfer.BlockSparseAttentionWrapper(workspace(device))
    (q,), (k,), (v,) = batch.q, batch.k, batch.v
    wrapper.plan(
        offsets([2, 1, 3], device), blocks.nonzero()[:, 1].int(), 11, 24, 4, 8, q.shape[1], *k.shape[1:],
        mask=inside[blocks] if has_mask else None, q_data_type=q.dtype,
    )  # fmt: skip
    seen = (inside & blocks[..., None, None]).transpose(1, 2).reshape(12, 24)[:11]
    check(batch, wrapper.run(q, k, v, return_lse=True), causal=False, masks=[seen])


def test_sinks_and_page_tables(device):
    batch, sinks = Batch.random(device, LENGTHS, [3, 1, 40, 2]), torch.randn(8, device=device)
    (cache, plan), given = pages_of(batch, layout="HND"), batch.paged()
    wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(workspace(device), "HND", window_left=9)
    wrapper.plan(q_offsets(batch), *plan, causal=True, window_left=9)
    meaning = {"sinks": sinks, "scale": 0.1, "window": (9, None)}
    check(batch, wrapper.run(given["q"], cache, sinks, 0.1, return_lse=True), **meaning)
    tables = cache, workspace(device), given["page_table"], given["kv_lens"]
    results = flashinfer.prefill.trtllm_batch_context_with_kv_cache(
        given["q"], *tables, 40, 300, 0.1, 2.0, 4, given["q_offsets"], None, 9, sinks=sinks, return_lse=True
    )
    check(batch, results, **meaning, v_scale=2.0)
    for right in (0, 5, -1):
        results = flashinfer.prefill.trtllm_batch_context_with_kv_cache(
            given["q"], *tables, 40, 300, 0.1, 1.0, 4, given["q_offsets"], None,
            causal=False, window_right=right, return_lse=True,
        )  # fmt: skip
        check(batch, results, scale=0.1, causal=False, window=(None, None if right < 0 else right))
    batch.q = list(torch.randn(4, 2, 8, 128, device=device).bfloat16())
    results = flashinfer.decode.trtllm_batch_decode_with_kv_cache(
        torch.cat(batch.q), *tables, 300, torch.tensor([0.1], device=device), q_len_per_req=2, return_lse=True
    )
    check(batch, results, scale=0.1)


@pytest.mark.parametrize("causal", [False, True])
def test_latent_attention(device, causal):
    batch = Batch.random(device, [70, 5, 200], [1, 3, 2], heads=(16, 1), width=576)
    batch.v = [k[..., :512] for k in batch.k]
    given = batch.paged(32, flat=True)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(device))
    indices = given["q_offsets"].cpu(), given["page_offsets"], given["page_table"], given["kv_lens"].cpu()
    wrapper.plan(*indices, 16, 512, 64, 32, causal, 0.04, torch.bfloat16, torch.bfloat16)
    parts = *given["q"].split(512, -1), *given["k_cache"][:, :, 0].split(512, -1)
    check(batch, wrapper.run(*parts, return_lse=True), scale=0.04, causal=causal)
    batch.assert_matches(*wrapper.run(*parts, return_lse=True, return_lse_base_on_e=True), scale=0.04, causal=causal)


def test_sglang_replans_latent_attention_without_refreshing_any_offsets(device):
    buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in (3, 3, 300, 2)]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(device), True, *buffers)
    wrapper.plan(*(x.cpu() for x in buffers), 16, 512, 64, 1, True, 0.04, torch.bfloat16, torch.bfloat16)
    batch = Batch.random(device, [70, 200], [1, 2], heads=(16, 1), width=576)
    batch.v = [k[..., :512] for k in batch.k]
    given = batch.paged(1, flat=True)
    buffers[2][:270] = given["page_table"]
    spare = torch.nn.functional.pad(given["page_offsets"].cpu(), (0, 5))
    workspaces = None, None, wrapper._pin_memory_int_workspace_buffer
    wrapper._cached_module.plan(*workspaces, given["q_offsets"].cpu(), spare, given["kv_lens"].cpu(), 16, 512, True)
    parts = *given["q"].split(512, -1), *given["k_cache"][:, :, 0].split(512, -1)
    check(batch, wrapper.run(*parts, return_lse=True), scale=0.04)


def test_sglang_replans_prompts_after_refreshing_their_indices(device):
    buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in (3, 3, 300, 2)]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(device), "NHD", True, *buffers)
    wrapper.plan(*(x.cpu() for x in buffers), 8, 2, 128, 1, causal=True)
    batch = Batch.random(device, [70, 200], [4, 4])
    cache, (indptr, indices, last, *_) = pages_of(batch, 1)
    for buffer, values in zip(buffers, (q_offsets(batch), indptr, indices, last), strict=True):
        buffer[: len(values)] = values
    lengths = torch.tensor([70, 200])
    wrapper._cached_module.plan(None, None, None, q_offsets(batch), indptr.cpu(), lengths, wrapper._max_total_num_rows)
    check(batch, wrapper.run(torch.cat(batch.q), cache, return_lse=True))


def test_scales_of_fp8_heads_go_by_position(device):
    batch, scales = Batch.random(device, [70, 200], [4, 9], cache_dtype=E4M3), torch.tensor([0.5, 2.0], device=device)
    batch.q = [q.to(E4M3).to(q.dtype) for q in batch.q]
    (cache, plan), q = pages_of(batch), torch.cat(batch.q).to(E4M3)
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(device), batch_invariant=False)
    paged.plan(q_offsets(batch), *plan, causal=True, use_token_head_sf=False)
    ragged, given = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(device)), batch.ragged()
    ragged.plan(q_offsets(batch), given["kv_offsets"], 8, 2, 128, causal=True)
    for wrapper, keys in ((paged, [cache]), (ragged, [given["k"], given["v"]])):
        results = wrapper.run(q, *keys, scales.new_full((8,), 0.25), scales, scales.flip(0), return_lse=True)
        check(batch, results, scale=0.25 * 128**-0.5, k_scale=scales, v_scale=scales.flip(0))
    with pytest.raises(neve.UnsupportedError, match="three scales of FP8 q, k and v"):
        paged.run(q.bfloat16(), cache, scales)


@pytest.mark.parametrize("queries", [1, 3])
def test_a_shared_prefix(device, queries):
    own, prefix = Batch.random(device, [50, 41], [queries] * 2), Batch.random(device, [37], seed=3)
    (cache, plan), q, shared = pages_of(own), torch.cat(own.q), (prefix.k[0], prefix.v[0])
    if queries == 1:
        wrapper, options = flashinfer.BatchDecodeWithSharedPrefixPagedKVCacheWrapper(workspace(device)), {}
    else:
        wrapper, options = (
            flashinfer.BatchPrefillWithSharedPrefixPagedKVCacheWrapper(workspace(device)),
            {"causal": True},
        )
        plan = q_offsets(own), *plan
    wrapper.begin_forward(*plan)
    for out, own_q, k, v in zip(
        wrapper.forward(q, *shared, cache, **options).chunk(2), own.q, own.k, own.v, strict=True
    ):
        request = own_q, torch.cat([shared[0], k]), torch.cat([shared[1], v])
        assert_within_bound(out, *(dense_attention(*request, dtype)[0] for dtype in (torch.float64, q.dtype)))


def test_cascades(device):
    """Two requests share their first 32 keys."""
    batch = Batch.random(device, [50, 41], [3, 2])
    batch.k[1][:32], batch.v[1][:32] = batch.k[0][:32], batch.v[0][:32]
    (cache, (_, pages, last, *sizes)), q = pages_of(batch), torch.cat(batch.q)
    ints = functools.partial(torch.tensor, dtype=torch.int32)
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace(device))
    wrapper.plan(
        [ints([0, 5]), ints([0, 3, 5])], [ints([0, 2]), ints([0, 2, 3])], [pages[:2], pages[[2, 3, 6]]],
        [ints([16]), last], *sizes, causal=True,
    )  # fmt: skip
    for own, *request in zip(wrapper.run(q, cache).split([3, 2]), batch.q, batch.k, batch.v, strict=True):
        assert_within_bound(own, *(dense_attention(*request, dtype)[0] for dtype in (torch.float64, q.dtype)))


def test_merging_in_base_2(device):
    v, s = torch.randn(5, 3, 4, 64, device=device), 3 * torch.randn(5, 3, 4, device=device)

    def merged(count):
        weights = 2 ** s[:, :count].double()
        total = weights.sum(1)
        return ((weights[..., None] * v[:, :count]).sum(1) / total[..., None]).float(), total.log2().float()

    torch.testing.assert_close(flashinfer.merge_states(v, s), merged(3))
    own, mask = (v[:, 0].clone(), s[:, 0].clone()), torch.tensor([1, 0, 1, 1, 0], dtype=torch.bool, device=device)
    flashinfer.merge_state_in_place(*own, v[:, 1], s[:, 1], mask)
    torch.testing.assert_close([x[mask] for x in own], [x[mask] for x in merged(2)])
    assert_same_bits([x[~mask] for x in own], (v[~mask, 0], s[~mask, 0]))


@every_layout
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)
def test_appending(device, layout, cache_dtype):
    batch, new = Batch.random(device, LENGTHS, cache_dtype=cache_dtype), [20, 1, 0, 16]
    full, (indptr, indices, last, *_) = pages_of(batch, layout=layout)
    seq_lens = flashinfer.get_seq_lens(indptr, last, 16)
    requests, positions = flashinfer.get_batch_indices_positions(offsets(new, device), seq_lens, sum(new))
    assert (seq_lens.tolist(), requests.tolist()) == (LENGTHS, [0] * 20 + [1] + [3] * 16)
    assert positions.tolist() == [*range(34, 54), 0, *range(16)]
    k, v = (torch.cat([x[len(x) - n :] for x, n in zip(side, new, strict=True)]) for side in (batch.k, batch.v))
    for side in (batch.k, batch.v):
        for x, n in zip(side, new, strict=True):
            x[len(x) - n :] = 0
    cache, _ = pages_of(batch, layout=layout)
    flashinfer.append_paged_kv_cache(k, v, requests, positions, cache, indices, indptr, last, layout)
    flashinfer.append_paged_kv_cache(v, k, requests, positions + 1000, cache, indices, indptr, last, layout)
    assert_same_bits(cache, full)


def test_appending_latents(device):
    rows, pool = torch.randn(2, 576, device=device).bfloat16(), torch.zeros(3, 4, 576, device=device).bfloat16()
    requests, positions, *pages = (torch.tensor(x, device=device) for x in ([0, 0], [3, 4], [2, 0], [0, 2], [1]))
    flashinfer.append_paged_mla_kv_cache(*rows.split(512, -1), requests, positions, *pool.split(512, -1), *pages)
    assert_same_bits(pool[[2, 0], [3, 0]], rows)
    assert pool.any(-1).sum() == 2


def graph_wrapper(device):
    buffers = (torch.zeros(size, dtype=torch.int32, device=device) for size in (5, 600, 4))
    return flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(device), *buffers)


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("fast", [False, True])
def test_a_captured_run_follows_each_plan_and_nothing_waits(fast):
    batch, wrapper = Batch.random("cuda", [1] * 4), graph_wrapper("cuda")
    (cache, plan), q = pages_of(batch, pages=600), torch.cat(batch.q)
    wrapper.plan(*plan)
    wrapper.run(q, cache)
    graph, results = capture(lambda: wrapper.run(q, cache, return_lse=True))
    if fast:
        wrapper.plan = functools.partial(flashinfer.fast_decode_plan, wrapper)
    for lengths in ([8192, 17, 0, 300], [2, 2, 2, 2]):
        batch = Batch.random("cuda", lengths, seed=lengths[0])
        new_cache, (indptr, indices, last, *sizes) = pages_of(batch, pages=600)
        cache.copy_(new_cache), q.copy_(torch.cat(batch.q))
        if fast:
            wrapper._paged_kv_indptr_buf.copy_(indptr), wrapper._paged_kv_last_page_len_buf.copy_(last)
            wrapper._paged_kv_indices_buf[: len(indices)] = indices
        on_host = indptr.cpu()
        with no_host_sync():
            wrapper.plan(on_host, indices, last, *sizes)
            graph.replay()
        check(batch, results)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_a_captured_prompt_follows_each_mask():
    sizes = {
        "qo_indptr": 3,
        "paged_kv_indptr": 3,
        "paged_kv_indices": 30,
        "paged_kv_last_page_len": 2,
        "mask_indptr": 3,
    }
    buffers = {f"{name}_buf": torch.zeros(size, dtype=torch.int32, device="cuda") for name, size in sizes.items()}
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        workspace("cuda"), use_cuda_graph=True, custom_mask_buf=torch.zeros(150, dtype=torch.uint8).cuda(), **buffers
    )
    graph = None
    for lengths in ([4, 9], [200, 100], [33, 4]):  # The second fills the mask's buffer to its last byte.
        batch = Batch.random("cuda", lengths, [4, 4], seed=lengths[0])
        (new_cache, plan), masks = pages_of(batch, pages=30), [torch.rand(4, n, device="cuda") < 0.6 for n in lengths]
        wrapper.plan(q_offsets(batch), *plan, custom_mask=torch.cat([mask.flatten() for mask in masks]))
        if graph is None:
            run = functools.partial(wrapper.run_return_lse, q := torch.cat(batch.q), cache := new_cache)
            run()
            graph, results = capture(run)
        cache.copy_(new_cache), q.copy_(torch.cat(batch.q))
        graph.replay()
        check(batch, results, masks=masks, causal=False)


@pytest.mark.parametrize("pinned", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_hosts_arrays_may_change_as_soon_as_a_plan_returns(device, pinned):
    wrapper, results = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device)), []
    batches = [Batch.random(device, lengths) for lengths in ([5, 900], [700, 3])]
    calls = [(torch.cat(batch.q), *pages_of(batch)) for batch in batches]
    on_host = [[torch.empty(x.shape, dtype=x.dtype, pin_memory=pinned).copy_(x) for x in c[2][:3]] for c in calls]
    if device == "cuda":
        torch.cuda._sleep(400_000_000)
    for (q, cache, plan), arrays in zip(calls, on_host, strict=True):
        wrapper.plan(*arrays, *plan[3:])
        for array in arrays:
            array.zero_()
        results.append(wrapper.run_return_lse(q, cache))
    for batch, own in zip(batches, results, strict=True):
        check(batch, own)


@pytest.mark.gpu
@pytest.mark.parametrize("option", [{"fixed_split_size": 2048}, {"disable_split_kv": True}], ids=str)
def test_fixed_splits_give_the_same_bits_in_any_batch(option):
    whole, results = Batch.random("cuda", [5000, *[700] * 40]), []
    for batch in (whole, whole.select([0])):
        (cache, plan), wrapper = pages_of(batch), flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace("cuda"))
        wrapper.plan(*plan, **option)
        results.append([x[0] for x in wrapper.run_return_lse(torch.cat(batch.q), cache)])
    assert_same_bits(*results)


def test_what_is_refused():
    batch, wrapper = Batch.random("cpu", LENGTHS), graph_wrapper("cpu")
    (cache, plan), q = pages_of(batch), torch.cat(batch.q)
    with pytest.raises(RuntimeError, match=r"plan\(\) before run"):
        wrapper.run(q, cache)
    for changed, error, message in (
        (lambda: wrapper.plan(plan[0], torch.zeros(601).int(), *plan[2:]), ValueError, "601 entries.*buffer has 600"),
        (lambda: wrapper.plan(plan[0][:3], plan[1], plan[2][:2], *plan[3:]), ValueError, "3 entries.*buffer has 5"),
        (lambda: wrapper.plan(*plan, q_len_per_req=2), ValueError, "frozen at 1"),
        (lambda: wrapper.plan(*plan, "ROTARY"), ValueError, "pos_encoding_mode"),
        (lambda: wrapper.plan(*plan, prefix_len_ptr=plan[2]), neve.UnsupportedError, "prefix_len_ptr"),
        (lambda: wrapper.plan(*plan, a_later_option=False), neve.UnsupportedError, "a_later_option"),
        (lambda: wrapper.plan(*plan, o_data_type="half-ish"), TypeError, "half-ish"),
        (lambda: wrapper.run(q[:3], cache), ValueError, "4 rows of q"),
        (lambda: wrapper.run(q, cache.transpose(2, 3)), ValueError, "read as NHD"),
        (lambda: wrapper.run(q, cache[:, 0]), ValueError, "must be a pair"),
        (lambda: wrapper.run(q, cache, out=q.to(E4M3)), neve.UnsupportedError, "float8"),
        (lambda: wrapper.run(q, cache, lse=torch.empty(8, 4)), ValueError, r"lse must be float32 of shape \[4, 8\]"),
        (lambda: flashinfer.BatchDecodeWithPagedKVCacheWrapper(q, use_cuda_graph=True), ValueError, "needs a buffer"),
    ):
        wrapper.plan(*plan)
        with pytest.raises(error, match=message):
            changed()
