"""Sums over very many keys or queries, which the tensor cores would truncate."""

import pytest
import torch

import neve
from tests.support.batches import Batch, attend, dense_attention
from tests.support.latent import E4M3, latent_batch, mla
from tests.support.memory import assert_same_bits, needs_gpu_memory

pytestmark = [pytest.mark.gpu, pytest.mark.no_memcheck]
LENGTHS = pytest.mark.parametrize(("dtype", "length"), [(torch.float16, 200_000), (torch.bfloat16, 2**20)], ids=str)


def assert_within_a_unit(actual, exact):
    """Of the last place. Rounding takes half of it."""
    unit = torch.finfo(actual.dtype).eps * 2 ** exact.abs().max().log2().floor()
    error = (actual - exact).abs().max() / unit
    assert error <= 1, f"the largest error is {error:.2f} units"


def shift(rows):
    """To a mean of 1.5, so that the sums keep growing."""
    rows.copy_(rows.float() / 4 + 1.5)


@LENGTHS
@pytest.mark.parametrize(("width", "cache_dtype"), [(64, None), (128, E4M3)], ids=str)
def test_unsplit_prompts(dtype, length, width, cache_dtype):
    needs_gpu_memory(4)
    batch = Batch.random("cuda", [length], [40], heads=(2, 1), width=width, dtype=dtype, cache_dtype=cache_dtype)
    shift(batch.v[0])
    out, lse = attend(batch.paged(256), batch_invariant=True, scale=0.03)
    exact, exact_lse = dense_attention(batch.q[0], batch.k[0], batch.v[0], torch.float64, scale=0.03)
    assert_within_a_unit(out, exact)
    torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=0)


def test_unsplit_latents():
    needs_gpu_memory(6)
    batch = latent_batch("cuda", [150_000], heads=2, dtype=torch.float16)
    shift(batch.k[0])
    out, _ = attend(batch.paged(64), mla, batch_invariant=True)
    assert_within_a_unit(out, dense_attention(batch.q[0], batch.k[0], batch.v[0], torch.float64, scale=192**-0.5)[0])


@LENGTHS
@pytest.mark.parametrize("queries", [1, 40])
def test_a_full_batch_of_requests_that_share_their_pages(dtype, length, queries):
    """There are too many to be split much. With 40 queries they also have pieces of several segments."""
    needs_gpu_memory(6)
    requests = 200 if queries == 1 else 40
    batch = Batch.random("cuda", [length], [queries], heads=(4, 4 if queries == 1 else 1), width=64, dtype=dtype)
    shift(batch.v[0])
    arguments = batch.paged(256)
    arguments |= {name: torch.cat([arguments[name]] * requests) for name in ("q", "page_table", "kv_lens")}
    arguments["q_offsets"] = torch.arange(requests + 1, device="cuda") * queries
    out = neve.paged_attention(**arguments, scale=0.03, max_q_len=queries).unflatten(0, (requests, -1))
    assert_within_a_unit(out, dense_attention(batch.q[0], batch.k[0], batch.v[0], torch.float64, scale=0.03)[0])


@pytest.mark.parametrize("length", [16384 - 1, 16384, 16384 + 1, 2 * 16384 + 130])
def test_rows_that_end_around_a_segments_end(length):
    batch = Batch.random("cuda", [length, 500], [300, 9], heads=(2, 1), dtype=torch.float16)
    alone = batch.select([0]).check(batch_invariant=True)
    assert_same_bits([x[:300] for x in batch.check(batch_invariant=True)], alone)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("width", "v_width"), [(64, 64), (128, 128), (192, 128)])
@pytest.mark.parametrize("many", ["queries", "keys"])
def test_gradients(many, width, v_width, deterministic, monkeypatch):
    """dV sums over many queries, and dQ over many keys, whose terms here all have one sign."""
    needs_gpu_memory(4)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    queries, keys = (150_000, 150) if many == "queries" else (150, 150_000)
    batch = Batch.random(
        "cuda", [keys] * 2, [queries] * 2, heads=(1, 1), width=width, v_width=v_width, dtype=torch.float16
    )
    q, k, v = batch.dense().values()
    k[..., :v_width] = v[..., : k.shape[-1]]
    d_out = (torch.randn(2, queries, 1, v_width, device="cuda") / 64 + 1.5).half() * (1 if many == "queries" else 4096)
    found = []
    for dtype in (torch.float16, torch.float64):
        leaves = [x.detach().to(dtype).requires_grad_() for x in (q / 8, k, v)]
        if dtype == torch.float16:
            out = neve.attention(*leaves, deterministic=deterministic)
        else:
            out = torch.stack([dense_attention(*own, dtype, causal=False)[0] for own in zip(*leaves, strict=True)])
        found.append(torch.autograd.grad(out, leaves[2 if many == "queries" else 0], d_out.to(dtype))[0])
    assert_within_a_unit(*found)
