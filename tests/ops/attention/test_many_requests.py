"""Batches of more requests than one block of threads can order, and the kernel for many short sequences."""

import pytest
import torch

import neve
from neve.ops.attention.short import steps as short
from tests.support.accuracy import assert_lse_close, assert_within_bound
from tests.support.batches import Batch, assert_unattended, attend, dense_attention
from tests.support.latent import LATENT_SCALE, latent_batch, mla

pytestmark = pytest.mark.gpu


@pytest.mark.curated
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    "kv_lens",
    [
        pytest.param([*[130] * 256, 20_000], id="long-last"),
        pytest.param([9000, *[i % 70 for i in range(600)], 5000, 7], id="two-long"),
        pytest.param([500] * 270, id="last-wave"),
    ],
)
def test_long_requests_among_many(kv_lens, batch_invariant):
    batch = latent_batch("cuda", kv_lens, heads=2)
    batch.assert_matches(*attend(batch.paged(64), mla, batch_invariant=batch_invariant), scale=LATENT_SCALE)


def test_prompts_among_many_requests_without_queries():
    kv_lens, q_lens = [3] * 700, [0] * 700
    kv_lens[5], kv_lens[400], kv_lens[699], q_lens[5], q_lens[400], q_lens[699] = 6000, 200, 900, 150, 200, 1
    batch = Batch.random("cuda", kv_lens, q_lens)
    batch.check(batch.ragged())


@pytest.mark.parametrize(("requests", "length"), [(257, 130), (1000, 70)])
def test_a_dense_batch_of_many(requests, length):
    batch = Batch.random("cuda", [length] * requests, [length] * requests, heads=(2, 1), width=64)
    batch.check(batch.dense())


@pytest.fixture
def any_batch_is_many(patch_steps, monkeypatch):
    launched, launch_short = [], short.launch_short
    patch_steps(short, "_FEWEST_ITEMS_FOR_AN_SM", 0)
    monkeypatch.setattr(short, "launch_short", lambda *arguments: launched.append(launch_short(*arguments)))
    yield
    assert launched


@pytest.mark.curated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "v_width"), [(64, 64), (32, 8), (72, 72), (128, 128), (40, 128)])
@pytest.mark.parametrize(("queries", "keys", "heads"), [(9, 9, (3, 3)), (17, 33, (6, 2)), (20, 5, (2, 1))], ids=str)
def test_short_dense_sequences(any_batch_is_many, dtype, width, v_width, queries, keys, heads):
    batch = Batch.random("cuda", [keys] * 3, [queries] * 3, heads=heads, width=width, v_width=v_width, dtype=dtype)
    batch.check(batch.dense(), causal=False)
    batch.check(batch.dense(head_major=True))


@pytest.mark.parametrize(
    "options", [{}, {"causal": False}, {"window": (7, 2), "causal": False}, {"scale": -0.1}], ids=str
)
def test_short_ragged_sequences_among_longer_ones(any_batch_is_many, options):
    kv_lens, q_lens = [9, 0, 64, 65, 1, 300, 16, 3, *[4] * 20], [9, 2, 64, 3, 0, 300, 65, 17, *[4] * 20]
    batch = Batch.random("cuda", kv_lens, q_lens, heads=(4, 2))
    scales = {"k_scale": torch.tensor([0.5, 1.5], device="cuda"), "v_scale": 2.0}
    batch.check(batch.ragged(gap=2), sinks=torch.randn(4, device="cuda"), **options, **scales)


def test_short_rows_that_no_request_owns_are_zeros(any_batch_is_many):
    batch = Batch.random("cuda", [5, 7], [5, 7])
    arguments = batch.ragged()
    arguments["q"] = torch.cat([arguments["q"][:2], arguments["q"], arguments["q"][:3]])
    arguments |= {
        "q_offsets": torch.tensor([2, 7, 0, 14, 0]).cuda(),
        "kv_offsets": torch.tensor([0, 5, 5, 12, 12]).cuda(),
    }
    out, lse = attend(arguments)
    batch.assert_matches(out[2:14], lse[2:14])
    assert_unattended(torch.cat([out[:2], out[14:]]), torch.cat([lse[:2], lse[14:]]))


@pytest.mark.no_memcheck
@pytest.mark.parametrize("is_ragged", [False, True])
def test_20000_sequences_of_nine_tokens(is_ragged):
    q, k, v = torch.randn(3, 20_000, 9, 2, 64, device="cuda").bfloat16()
    if is_ragged:
        offsets = torch.arange(20_001, device="cuda") * 9
        out, lse = neve.ragged_attention(*(x.flatten(0, 1) for x in (q, k, v)), offsets, offsets, return_lse=True)
    else:
        out, lse = neve.attention(q, k, v, return_lse=True)
    # The oracle takes the sequences for heads.
    as_heads = [x.reshape(20_000, 9, 2, -1).transpose(0, 1).flatten(1, 2) for x in (q, k, v, out, lse)]
    exact, plain = (dense_attention(*as_heads[:3], dtype, causal=False) for dtype in (torch.float64, q.dtype))
    assert_within_bound(as_heads[3], exact[0], plain[0])
    assert_lse_close(as_heads[4][..., 0], exact[1])
