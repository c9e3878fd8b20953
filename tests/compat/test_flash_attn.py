"""The three flavours of FlashAttention's interface."""

import inspect

import pytest
import torch

import neve
from neve.compat import flash_attn, flash_attn_interface
from neve.compat.flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from neve.compat.flash_attn.layers.rotary import apply_rotary_emb
from neve.compat.sgl_kernel import flash_attn as sgl
from tests.support.accuracy import assert_within_bound
from tests.support.batches import Batch, offsets
from tests.support.gradients import assert_gradients_match, draw_cotangents
from tests.support.graphs import capture, no_host_sync
from tests.support.memory import assert_same_bits, poisoned_allocations
from tests.support.peer_rows import angle_table, turned

E4M3 = torch.float8_e4m3fn
OPTIONS = [
    ({}, {"causal": False}),
    ({"causal": True, "window_size": (9, 5), "softmax_scale": 0.05}, {"window": (9, 0), "scale": 0.05}),
    ({"window_size": [-1, 5], "softcap": 2.0}, {"causal": False, "window": (None, 5), "softcap": 2.0}),
]
every_option = pytest.mark.parametrize(("options", "meaning"), OPTIONS, ids=["plain", "causal", "capped"])


def check(batch, results, **meaning):
    out, lse, *_ = results
    assert lse.is_contiguous()
    batch.assert_matches(out, lse.mT, **meaning)


@every_option
@pytest.mark.parametrize("module", [flash_attn, flash_attn_interface], ids=["2", "3"])
def test_dense_and_packed(device, module, options, meaning):
    batch = Batch.random(device, [70] * 2, [33] * 2)
    check(batch, module.flash_attn_func(**batch.dense(), return_attn_probs=True, **options), **meaning)
    batch, sinks = Batch.random(device, [70, 3, 0, 200], [33, 5, 2, 0]), torch.randn(8, device=device)
    q, q_offsets, k, v, kv_offsets = batch.ragged().values()
    results = module.flash_attn_varlen_func(
        q, k, v, q_offsets, kv_offsets, 33, 200, return_attn_probs=True, s_aux=sinks, **options
    )
    check(batch, results, sinks=sinks, **meaning)


def test_transformers_finds_the_keyword_for_sinks():
    for module in (flash_attn, flash_attn_interface):
        for function in (module.flash_attn_func, module.flash_attn_varlen_func, module.flash_attn_with_kvcache):
            assert {"s_aux", "softcap", "window_size"} <= inspect.signature(function).parameters.keys()


def test_stacked_inputs_alibi_and_an_odd_head_dim(device):
    batch, slopes = Batch.random(device, [40] * 2, [40] * 2, heads=(4, 4), width=59), torch.rand(2, 4, device=device)
    qkv, lengths = torch.stack(list(batch.dense().values()), 2), offsets([40, 40], device)
    options, rows = {"causal": True, "alibi_slopes": slopes, "return_attn_probs": True}, qkv.flatten(0, 1)
    for results in (
        flash_attn.flash_attn_qkvpacked_func(qkv, **options),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options),
        flash_attn.flash_attn_varlen_qkvpacked_func(rows, lengths, 40, **options),
        flash_attn.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], lengths, lengths, 40, 40, **options),
    ):
        check(batch, results, alibi_slopes=slopes)


def test_a_prompt_over_pages_as_nano_vllm_and_vllm_call_it(device):
    batch = Batch.random(device, [300, 7, 600], [44, 7, 1])
    q, k, v, table, lengths, q_offsets = batch.paged(256).values()
    common = {"cu_seqlens_q": q_offsets, "max_seqlen_q": 44, "max_seqlen_k": 600, "causal": True, "block_table": table}
    kv_offsets = offsets(lengths.tolist(), device)
    check(batch, flash_attn.flash_attn_varlen_func(q, k, v, cu_seqlens_k=kv_offsets, return_attn_probs=True, **common))

    batch = Batch.random(device, [300, 7, 600], [44, 7, 1], cache_dtype=E4M3)
    _, k, v, *_ = batch.paged(256).values()
    out, descale = torch.empty_like(q), torch.tensor(0.5, device=device).expand(3, 2)
    results = flash_attn.flash_attn_varlen_func(
        q, k, v, seqused_k=lengths, out=out, k_descale=descale, v_descale=descale, q_descale=None, fa_version=3,
        return_softmax_lse=True, **common,
    )  # fmt: skip
    assert results[0] is out
    check(batch, results, k_scale=0.5, v_scale=0.5)


@every_option
@pytest.mark.parametrize("queries", [1, 4])
def test_a_cache_in_pages_or_in_rows(device, queries, options, meaning):
    batch = Batch.random(device, [300, 0, 17], [queries] * 3)
    q, given = torch.stack(batch.q), batch.paged(256)
    common = {"cache_seqlens": given["kv_lens"], "return_softmax_lse": True, **options}
    caches = given["k_cache"], given["v_cache"]
    check(batch, flash_attn.flash_attn_with_kvcache(q, *caches, block_table=given["page_table"], **common), **meaning)
    given = batch.paged(300)
    caches, rows = (given["k_cache"], given["v_cache"]), given["page_table"][:, 0].clamp(min=0)
    check(batch, flash_attn_interface.flash_attn_with_kvcache(q, *caches, cache_batch_idx=rows, **common), **meaning)


@pytest.mark.parametrize(("cache_seqlens", "length"), [(None, 40), (25, 25)])
def test_one_length_for_the_whole_cache(device, cache_seqlens, length):
    whole = Batch.random(device, [40] * 2)
    results = flash_attn.flash_attn_with_kvcache(
        *whole.dense().values(), cache_seqlens=cache_seqlens, return_softmax_lse=True
    )
    check(Batch(whole.q, *([x[:length] for x in side] for side in (whole.k, whole.v))), results)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_new_keys_are_rotated_and_appended(device, packed, causal):
    """The angles are quarter turns, so that rotating rounds nothing."""
    before, new = [30, 0, 15], [3, 1, 2] if packed else [3] * 3
    batch = Batch.random(device, [old + n for old, n in zip(before, new, strict=True)], new)
    cos, sin = (x.round().to(device, torch.bfloat16) for x in angle_table(torch.pi / 2 * torch.randint(4, (40, 32))))
    q, k, v = (torch.cat([x[-n:] for x, n in zip(side, new, strict=True)]) for side in (batch.q, batch.k, batch.v))
    for x, old in zip([*batch.k, *batch.v], before * 2, strict=True):
        x[old:] = 0
    _, k_cache, v_cache, table, _, q_offsets = batch.paged(16).values()
    for i, (old, own_k, own_v) in enumerate(zip(before, k.split(new), v.split(new), strict=True)):
        at = old + torch.arange(new[i], device=device)
        batch.k[i][old:], batch.v[i][old:] = turned(own_k, cos[at], sin[at], interleaved=True), own_v
        at = at if causal else at[:1]
        batch.q[i] = turned(batch.q[i], cos[at], sin[at], interleaved=True).bfloat16()

    lengths, unchanged = torch.tensor(before, dtype=torch.int32, device=device), (q.clone(), k.clone())
    common = {
        "rotary_cos": cos,
        "rotary_sin": sin,
        "cache_seqlens": lengths,
        "causal": causal,
        "return_softmax_lse": True,
    }
    if packed:
        results = flash_attn_interface.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, page_table=table, cu_seqlens_q=q_offsets, cu_seqlens_k_new=q_offsets, **common
        )
    else:
        q4, k4, v4 = (x.unflatten(0, (3, 3)) for x in (q, k, v))
        results = flash_attn.flash_attn_with_kvcache(q4, k_cache, v_cache, k4, v4, block_table=table, **common)
    check(batch, results, causal=causal)
    expected = batch.paged(16)
    torch.testing.assert_close(
        (k_cache, v_cache), (expected["k_cache"], expected["v_cache"]), rtol=0, atol=0, equal_nan=True
    )
    assert_same_bits((q, k), unchanged)
    assert lengths.tolist() == before


def test_a_cache_as_sglang_calls_it(device):
    batch, sinks = Batch.random(device, [90, 7, 33], [20, 1, 33], cache_dtype=E4M3), torch.randn(8, device=device)
    q, k, v, table, lengths, q_offsets = batch.paged(1).values()
    descale = torch.tensor([0.5, 2.0], device=device)
    results = sgl.flash_attn_with_kvcache(
        q=q, k_cache=k, v_cache=v, page_table=table, cache_seqlens=lengths, cu_seqlens_q=q_offsets,
        cu_seqlens_k_new=offsets(lengths.tolist(), device), max_seqlen_q=33, softmax_scale=0.05, causal=True,
        window_size=(-1, -1), softcap=0.0, k_descale=descale.expand(3, 2), v_descale=descale.expand(3, 2), num_splits=0,
        pack_gqa=None, sm_margin=0, return_softmax_lse=True, sinks=sinks, ver=3,
    )  # fmt: skip
    check(batch, results, scale=0.05, k_scale=descale, v_scale=descale, sinks=sinks)


@pytest.mark.parametrize("packed", [False, True])
def test_fp8_with_descales_for_each_request(device, packed):
    batch = Batch.random(device, [50] * 3, [9] * 3, dtype=E4M3)
    descales = {f"{name}_descale": 2.0 ** torch.randint(-2, 1, (3, 2), device=device) for name in "qkv"}
    if packed:
        q, q_offsets, k, v, kv_offsets = batch.ragged().values()
        results = sgl.flash_attn_varlen_func(q, k, v, q_offsets, kv_offsets, return_softmax_lse=True, **descales)
    else:
        results = flash_attn_interface.flash_attn_func(**batch.dense(), return_attn_probs=True, **descales)
    values = (
        [
            (x.float() * own.repeat_interleave(x.shape[1] // 2)[:, None]).bfloat16()
            for x, own in zip(side, descale, strict=True)
        ]
        for side, descale in zip((batch.q, batch.k, batch.v), descales.values(), strict=True)
    )
    check(Batch(*values), results, causal=False)


def test_latent_attention_through_qv(device):
    batch = Batch.random(device, [70, 200], [1, 3], heads=(16, 1), width=576)
    batch.v = [k[..., :512] for k in batch.k]
    q, cache, _, table, lengths, q_offsets = batch.paged(1).values()
    results = sgl.flash_attn_with_kvcache(
        q=q[..., 512:], k_cache=cache[..., 512:], v_cache=cache[..., :512], qv=q[..., :512], page_table=table,
        cache_seqlens=lengths, cu_seqlens_q=q_offsets, max_seqlen_q=3, causal=True, return_softmax_lse=True,
    )  # fmt: skip
    check(batch, results)


@pytest.mark.parametrize("latent", [512, 256])
def test_qv_with_sinks_and_several_kv_heads(device, latent):
    batch = Batch.random(device, [70, 0, 200], [1, 2, 3], heads=(16, 2), width=latent + 64)
    batch.v, sinks = [k[..., :latent] for k in batch.k], torch.randn(16).to(device)
    q, cache, _, table, lengths, q_offsets = batch.paged(16).values()
    results = sgl.flash_attn_with_kvcache(
        q[..., latent:], cache[..., latent:], cache[..., :latent], qv=q[..., :latent], page_table=table,
        cache_seqlens=lengths, cu_seqlens_q=q_offsets, causal=True, return_softmax_lse=True, sinks=sinks, only_qv=False,
    )  # fmt: skip
    check(batch, results, sinks=sinks)


def test_qv_without_a_cache(device):
    batch = Batch.random(device, [70] * 2, [33] * 2, width=192)
    batch.v = [k[..., 64:] for k in batch.k]
    q, k, v = batch.dense().values()
    results = flash_attn_interface.flash_attn_func(q[..., :64], k[..., :64], v, qv=q[..., 64:], return_attn_probs=True)
    check(batch, results, causal=False)


@pytest.mark.parametrize("window", [torch.tensor([9, 5]), (torch.tensor(9), torch.tensor(5))], ids=["one", "two"])
def test_a_window_may_be_tensors(device, window):
    batch = Batch.random(device, [70] * 2, [33] * 2)
    q, k, v = batch.dense().values()
    results = flash_attn.flash_attn_with_kvcache(q, k, v, window_size=window, return_softmax_lse=True)
    check(batch, results, causal=False, window=(9, 5))


def test_fa3_packs_its_own_way_and_merges_splits(device):
    batch = Batch.random(device, [70] * 2, [70] * 2, width=40)
    q, k, v = batch.dense().values()
    qkv = torch.cat([q, k, v], 2)
    check(
        batch, flash_attn_interface.flash_attn_qkvpacked_func(qkv, causal=True, num_heads_q=8, return_attn_probs=True)
    )
    parts = zip(k.chunk(3, 1), v.chunk(3, 1), strict=True)
    outs, lses = zip(
        *(flash_attn_interface.flash_attn_func(q, *part, return_attn_probs=True) for part in parts), strict=True
    )
    merged = flash_attn_interface.flash_attn_combine(torch.stack(outs).float(), torch.stack(lses).mT, out_dtype=q.dtype)
    batch.assert_matches(*merged, causal=False)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_decoding_is_captured_and_launches_only_neves_kernels():
    batch = Batch.random("cuda", [300, 0, 17])
    _, k, v, table, lengths = batch.paged(256).values()
    q, replayed = torch.stack(batch.q), torch.ones_like(lengths)

    def decode():
        return flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=replayed, block_table=table, causal=True)

    decode()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, no_host_sync():
        decode()
    assert not {"aten::copy_", "aten::arange", "aten::fill_"} & {event.name for event in profile.events()}
    graph, out = capture(decode)
    replayed.copy_(lengths)
    graph.replay()
    batch.assert_matches(out[:, 0], neve.paged_attention(q[:, 0], k, v, table, lengths, return_lse=True)[1])


def test_padding(device):
    x, mask = torch.randn(2, 4, 3, device=device), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]], device=device)
    rows, indices, lengths, longest, used = unpad_input(x, mask)
    assert (indices.tolist(), lengths.tolist(), longest, used.tolist()) == ([1, 2, 4, 5, 6], [0, 2, 5], 3, [2, 3])
    assert lengths.dtype == torch.int32 and torch.equal(rows, index_first_axis(x.flatten(0, 1), indices))
    assert torch.equal(pad_input(rows, indices, 2, 4), x * mask[..., None])


def test_rotary_embeddings(device):
    x, starts = torch.randn(2, 5, 3, 64, device=device).bfloat16(), torch.tensor([7, 0], device=device)
    cos, sin = (table.to(device) for table in angle_table(torch.rand(20, 16) * 6))
    at = starts[:, None] + torch.arange(5, device=device)
    exact = turned(x, cos[at], sin[at])
    assert_within_bound(apply_rotary_emb(x, cos, sin, seqlen_offsets=starts), exact, exact.bfloat16())
    apply_rotary_emb(x.flatten(0, 1), cos, sin, False, True, starts, offsets([5, 5], device), 5)
    assert_within_bound(x, exact, exact.bfloat16())


def test_what_is_refused():
    q = torch.zeros(1, 2, 2, 8)
    for call, name in (
        (lambda: flash_attn.flash_attn_func(q, q, q, 0.1), "dropout_p"),
        (lambda: sgl.flash_attn_with_kvcache(q, q, q, only_qv=True), "only_qv"),
        (lambda: sgl.flash_attn_with_kvcache(q, q, q, score_mod=print), "score_mod"),
    ):
        with pytest.raises(neve.UnsupportedError, match=name):
            call()
    with pytest.raises(ValueError, match="cache_seqlens"):
        flash_attn.flash_attn_with_kvcache(q, q, q, q, q)


@pytest.mark.parametrize("module", [flash_attn, flash_attn_interface], ids=["2", "3"])
@pytest.mark.parametrize("packed", [False, True])
def test_gradients(device, module, packed):
    batch = Batch.random(device, [300] * 2, [40] * 2, heads=(4, 2), width=59)
    operands = [(batch.ragged() if packed else batch.dense())[name].requires_grad_() for name in "qkv"]
    lengths = (offsets([40] * 2, device), offsets([300] * 2, device), 40, 300) * packed
    function = module.flash_attn_varlen_func if packed else module.flash_attn_func
    d_out, d_lse = cotangents = draw_cotangents(batch, with_lse=True)

    def gradients(**options):
        out, lse, *_ = function(*operands, *lengths, causal=True, softcap=5.0, return_attn_probs=True, **options)
        return torch.autograd.grad([out, lse], operands, [d_out.view_as(out), d_lse.view(out.shape[:-1]).mT])

    assert_gradients_match(batch, cotangents, *gradients(), softcap=5.0)
    with poisoned_allocations():
        expected = gradients()
    assert_same_bits(gradients(deterministic=True), expected)


def test_descales_are_not_read_beside_16_bit_tensors(device):
    batch = Batch.random(device, [70] * 2, [33] * 2)
    descales = {f"{name}_descale": torch.full((2, 2), 0.25, device=device) for name in "qkv"}
    q, k, v = batch.dense().values()
    check(batch, flash_attn_interface.flash_attn_func(q, k, v, return_attn_probs=True, **descales), causal=False)
    check(batch, sgl.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **descales), causal=False)


@pytest.mark.parametrize("width", [100, 59])
def test_a_cache_of_any_head_dim(device, width):
    batch = Batch.random(device, [30] * 2, [4] * 2, width=width)
    q, k, v = batch.dense().values()
    caches = [torch.cat([x[:, :26], torch.zeros_like(x)], 1) for x in (k, v)]
    results = flash_attn.flash_attn_with_kvcache(
        q, *caches, k[:, 26:], v[:, 26:], cache_seqlens=26, causal=True, return_softmax_lse=True
    )
    check(batch, results)
    assert_same_bits([cache[:, :30] for cache in caches], [k, v])


@pytest.mark.parametrize("module", [flash_attn, flash_attn_interface], ids=["2", "3"])
def test_mistakes_that_shapes_and_numbers_show_are_refused(module):
    def call(requests, new, room, **options):
        q, caches = torch.randn(requests, new, 2, 16), torch.zeros(2, 2, room, 2, 16)
        try:
            module.flash_attn_with_kvcache(q, *caches, q, q, **options)
        finally:
            assert not caches.any()

    table, lengths = dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(8, 8)), torch.zeros(2, dtype=torch.int32)
    for message, sizes, options in (
        ("rotary_cos has 8 rows, but the tokens reach position 11", (2, 12, 32), {"cache_seqlens": lengths, **table}),
        ("rotary_cos has 8 rows, but the tokens reach position 9", (2, 4, 32), {"cache_seqlens": 6, **table}),
        ("q has 3 requests, but k_cache holds only 2", (3, 1, 8), {"cache_seqlens": 0}),
        ("cache_seqlens is 6 and k has 4 new tokens, but a request's cache holds 8", (2, 4, 8), {"cache_seqlens": 6}),
        ("k has 9 new tokens", (2, 9, 8), {"cache_seqlens": lengths}),
    ):
        with pytest.raises(ValueError, match=message):
            call(*sizes, **options)
    for tokens, offset in ((12, 0), (4, 5)):
        with pytest.raises(ValueError, match="cos has 8 rows"):
            apply_rotary_emb(torch.ones(1, tokens, 2, 16), *table.values(), seqlen_offsets=offset)
