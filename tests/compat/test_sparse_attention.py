"""FlashMLA's calls, and DeepGEMM's for the indexer, against their definitions."""

import pytest
import torch

import neve
from neve.compat import deep_gemm, flash_mla
from tests.support.batches import Batch, dense_attention
from tests.support.latent import E4M3, latent_batch, make_packable, packed_latents


@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, True), (3, False)])
def test_dense_decoding(device, queries, causal):
    batch = latent_batch(device, [130, 5], [queries] * 2)
    given = batch.paged(64)
    out, lse = flash_mla.flash_mla_with_kvcache(
        torch.stack(batch.q), given["k_cache"], given["page_table"], given["kv_lens"], 512,
        *flash_mla.get_mla_metadata(given["kv_lens"], 16 * queries, 1), causal=causal,
    )  # fmt: skip
    assert lse.shape == (2, 16, queries)
    batch.assert_matches(out, lse.mT, causal=causal)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("kv_lens", "first_column"), [([130], 0), ([130, 5, 200], 0), ([5, 200], 2)])
def test_a_view_of_the_tables_first_column_stands_for_its_rows(device, kv_lens, first_column, is_compiled):
    """SGLang captures its graphs with such a view, and replays them with longer requests."""
    batch = latent_batch(device, kv_lens)
    given = batch.paged(64)
    table = torch.nn.functional.pad(given["page_table"], (first_column, 0))[:, first_column : first_column + 1]
    attend = flash_mla.flash_mla_with_kvcache
    attend = torch.compile(attend, backend="aot_eager") if is_compiled else attend
    out, lse = attend(torch.stack(batch.q), given["k_cache"], table, given["kv_lens"], 512)
    batch.assert_matches(out, lse.mT)


def test_dense_decoding_in_fp8(device):
    batch = latent_batch(device, [130, 5], cache_dtype=E4M3)
    given, q = batch.paged(64), torch.stack(batch.q).to(E4M3)
    descales = {"descale_q": torch.tensor([0.5], device=device), "descale_k": torch.tensor([1.5], device=device)}
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, given["k_cache"], given["page_table"], given["kv_lens"], 512, **descales
    )
    Batch(list(q.bfloat16() / 2), batch.k, batch.v).assert_matches(out, lse.mT, k_scale=1.5, v_scale=1.5)


def chosen_from(keys, q, indices, lengths):
    rows = [
        keys[[i for i in own[:length].tolist() if 0 <= i < len(keys)]]
        for own, length in zip(indices, lengths, strict=True)
    ]
    return Batch(list(q.split(1)), rows, [own[..., :512] for own in rows])


def test_sparse_decoding_from_the_fp8_cache(device):
    batch = make_packable(latent_batch(device, [256], [4]))
    keys, q, indices = batch.k[0], batch.q[0], torch.randint(-1, 256, (2, 2, 64), device=device).int()
    cache = packed_latents(*keys.split(512, -1), keys[..., :512:128].float()).view(4, 64, 1, 656)
    out = torch.empty(2, 2, 16, 512, dtype=q.dtype, device=device)
    returned, lse = flash_mla.flash_mla_with_kvcache(
        q.unflatten(0, (2, 2)), cache.view(E4M3), None, None, 512, *flash_mla.get_mla_metadata(), is_fp8_kvcache=True,
        indices=indices, topk_length=torch.tensor([64, 9], device=device), out=out,
    )  # fmt: skip
    assert returned is out
    chosen_from(keys, q, indices.flatten(0, 1), [64, 64, 9, 9]).assert_matches(out, lse.mT)


def test_sparse_prefill_with_a_sink_that_is_no_part_of_the_lse(device):
    batch = latent_batch(device, [200], [3])
    keys, q, indices = batch.k[0], batch.q[0], torch.randint(-9, 220, (3, 1, 64), device=device).int()
    out, _, lse = flash_mla.flash_mla_sparse_fwd(q, keys, indices, 0.04)
    chosen = chosen_from(keys, q, indices[:, 0], [64] * 3)
    chosen.assert_matches(out, lse, scale=0.04)

    sink = torch.linspace(0, 9, 16, device=device)
    sink[:2] = torch.tensor([-torch.inf, torch.inf])
    with_sink, _, same_lse = flash_mla.flash_mla_sparse_fwd(q, keys, indices, 0.04, attn_sink=sink)
    assert torch.equal(same_lse, lse) and torch.equal(with_sink[:, 0], out[:, 0]) and not with_sink[:, 1].any()
    exact = dense_attention(chosen.q[0], chosen.k[0], chosen.v[0], torch.float64, scale=0.04, sinks=sink)[0]
    torch.testing.assert_close(with_sink[:1, 2:].double(), exact[:, 2:], atol=0.02, rtol=0.02)


def test_a_second_cache_is_refused():
    q, cache = torch.zeros(1, 1, 16, 576), torch.zeros(1, 64, 1, 576)
    with pytest.raises(neve.UnsupportedError, match="extra_k_cache"):
        flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, extra_k_cache=cache)


def draw_indexer(device, tokens, keys):
    """Small integers, whose scores are exact."""
    q, codes = (torch.randint(-2, 3, shape, device=device).to(E4M3) for shape in ((tokens, 32, 128), (keys, 128)))
    weights, scales = torch.randint(-4, 5, (tokens, 32), device=device).float(), torch.rand(keys, device=device)
    return q, codes, scales, weights, (weights[..., None] * (q.float() @ codes.float().T).relu()).sum(1) * scales


def test_logits_between_each_querys_limits(device):
    q, codes, scales, weights, expected = draw_indexer(device, 3, 300)
    starts, ends = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 0, 290], [1, 270, 300]))
    seen = (torch.arange(300, device=device) >= starts[:, None]) & (torch.arange(300, device=device) < ends[:, None])
    found = deep_gemm.fp8_mqa_logits(q, (codes, scales), weights, starts, ends)
    assert torch.equal(found, expected.where(seen, -torch.inf))
    uncleaned = deep_gemm.fp8_fp4_mqa_logits((q, None), (codes, scales), weights, starts, ends, clean_logits=False)
    assert torch.equal(uncleaned[seen], expected[seen])


@pytest.mark.parametrize("lens", [[128, 70], [[127, 128], [69, 70]]], ids=["of requests", "of queries"])
@pytest.mark.parametrize("columns", [2, 1], ids=["whole table", "view of a column"])
def test_paged_logits(device, lens, columns):
    q, codes, scales, weights, expected = draw_indexer(device, 4, 256)
    cache = torch.cat([x.view(4, -1).view(torch.uint8) for x in (codes, scales)], 1).view(4, 64, 1, 132)
    table, lens = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[2, 0], [3, 1]], lens))
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lens, 64, 132)
    q = q.unflatten(0, (2, 2))
    found = deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lens, table[:, :columns], schedule, 200, True)
    for token, length in enumerate([127, 128, 69, 70]):
        assert torch.equal(
            found[token, :length], expected[token].view(4, 64)[table[token // 2].long()].flatten()[:length]
        )
        assert found[token, length:].isneginf().all() and found.shape == (4, 200)
