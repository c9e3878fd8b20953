"""`precision="8bit"` and FP8 queries, against the bounds that the manual states."""

import pytest
import torch

from tests.support.batches import Batch, assert_unattended, attend, dense_attention, draw_indices
from tests.support.latent import E4M3, LATENT_SCALE, latent_batch, mla
from tests.support.memory import as_bytes, assert_same_bits

MIXED = {"kv_lens": [1, 129, 700, 0, 260, 1000], "q_lens": [1, 129, 40, 9, 1, 300]}


def as_codes(batch):
    return Batch([q.to(E4M3) for q in batch.q], batch.k, batch.v)


def rounded(q):
    """Each row in e4m3, under the power of two that puts its largest value in [128, 256)."""
    scale = 2 ** (q.double().abs().amax(-1, keepdim=True).log2().floor() - 7)
    return (q / scale).float().to(E4M3).double() * scale


def assert_within_8_bit_bound(batch, out, lse, masks=None, **options):
    lengths = [len(q) for q in batch.q]
    for i, (own, own_lse) in enumerate(zip(out.split(lengths), lse.split(lengths), strict=True)):
        q, k, v, options["mask"] = batch.q[i].double(), batch.k[i], batch.v[i], masks and masks[i]
        # The decode kernel, the portable tier and the CPU leave the queries as they are.
        candidates = [(x, *dense_attention(x, k, v, torch.float64, **options)) for x in (rounded(q), q)]
        seen, exact, exact_lse = min(candidates, key=lambda found: float((own_lse - found[2]).nan_to_num().norm()))
        magnitudes = dense_attention(seen, k, v.double().abs(), torch.float64, **options)[0]
        assert ((own - exact).abs() <= magnitudes / 8).all()
        assert (own - exact).norm() <= 0.03 * exact.norm()
        torch.testing.assert_close(own_lse.double(), exact_lse, atol=0.07, rtol=0)


def check(batch, arguments=None, operator=None, masks=None, **options):
    results = attend(arguments or batch.paged(), operator, precision="8bit", **options)
    assert_within_8_bit_bound(batch, *results, masks, **options)
    return results


@pytest.mark.curated
@pytest.mark.parametrize("queries", [torch.bfloat16, torch.float16, E4M3], ids=str)
@pytest.mark.parametrize(("width", "v_width"), [(128, 128), (96, 80), (256, 256), (192, 128), (64, 64), (72, 72)])
def test_every_variant(device, queries, width, v_width):
    shape = {"heads": (6, 2), "width": width, "v_width": v_width, "cache_dtype": E4M3}
    batch = Batch.random(device, **MIXED, **shape, dtype=queries if queries != E4M3 else torch.bfloat16)
    check(as_codes(batch) if queries == E4M3 else batch)


@pytest.mark.curated
@pytest.mark.parametrize("has_codes", [False, True])
@pytest.mark.parametrize(("heads", "widths"), [(16, (512, 64)), (128, (512, 64)), (20, (512, 0)), (16, (256, 64))])
def test_latent_heads(device, heads, widths, has_codes):
    batch = latent_batch(device, [1, 63, 64, 700, 0, 300], [1, 1, 2, 1, 1, 5], heads, widths, cache_dtype=E4M3)
    batch = as_codes(batch) if has_codes else batch
    check(batch, batch.paged(64), mla, scale=LATENT_SCALE, k_scale=0.5, v_scale=0.5)


@pytest.mark.parametrize(
    "options", [{"causal": False}, {"window": (100, 0)}, {"softcap": 4.0}, {"scale": -0.05}], ids=str
)
def test_options(device, options):
    batch = Batch.random(device, **MIXED, cache_dtype=E4M3)
    scales = {"k_scale": torch.tensor([0.5, 1.25], device=device), "v_scale": 3.0}
    check(batch, **options, **scales, sinks=torch.randn(8, device=device))


def test_chosen_keys(device):
    batch = latent_batch(device, [700, 300], [1, 5], 64, cache_dtype=E4M3)
    indices, masks = draw_indices(batch, 200)
    check(batch, batch.paged(64) | {"indices": indices}, mla, masks, scale=LATENT_SCALE)


@pytest.mark.parametrize("latent", [False, True])
def test_the_layout_does_not_change_a_bit(device, latent):
    batch = (latent_batch if latent else Batch.random)(device, [300, 129], [50, 20], cache_dtype=E4M3)
    first, *others = (attend(batch.paged(size), mla if latent else None, precision="8bit") for size in (1, 8, 100, 128))
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("width", [128, 256])
def test_a_dominant_key_gives_its_value_exactly(device, width):
    batch = Batch.random(device, [300], [300], heads=(1, 1), width=width, cache_dtype=E4M3)
    keys = batch.k[0].float().sign()
    batch = Batch([(64 * keys).bfloat16()], [keys.to(E4M3)], batch.v)
    assert torch.equal(attend(batch.paged(), causal=False, precision="8bit")[0], batch.v[0].bfloat16())


def test_fp8_queries_are_exact_without_the_option(device):
    batch = as_codes(Batch.random(device, **MIXED, cache_dtype=E4M3))
    Batch([q.bfloat16() for q in batch.q], batch.k, batch.v).assert_matches(*attend(batch.paged()))


def test_a_row_that_sees_no_key_gives_zeros(device):
    batch = Batch.random(device, [0], [200], cache_dtype=E4M3)
    assert_unattended(*attend(batch.paged(table_width=1), precision="8bit"))


def test_an_attention_sink_does_not_drown_the_other_steps(device):
    """The first key leads by 20 nats and has no value, so the output is all the others'."""
    batch = Batch.random(device, [3000], [64], cache_dtype=E4M3)
    q, k, v = (x[0].float() for x in (batch.q, batch.k, batch.v))
    q[..., 0], k[..., 0], k[0, :, 0], v[:128] = 16, 0, 14, 0
    batch = Batch([q.bfloat16()], [k.to(E4M3)], [v.to(E4M3)])
    check(batch)


@pytest.mark.gpu
@pytest.mark.parametrize("latent", [False, True])
def test_long_sums_do_not_drift(latent):
    kv_lens, q_lens = [60_000, *[300] * 40], [64] * 41 if not latent else None
    batch = (latent_batch if latent else Batch.random)("cuda", kv_lens, q_lens, cache_dtype=E4M3)
    for rows in batch.k if latent else batch.v:
        rows.copy_(rows.float() / 4 + 1.5)
    options = {"scale": 0.01}
    out, _ = check(batch, batch.paged(64), mla if latent else None, **options)
    exact = dense_attention(batch.q[0], batch.k[0], batch.v[0], torch.float64, **options)[0]
    assert abs(out[: len(exact)].double().mean() / exact.mean() - 1) < 2**-8


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("precision", [None, "8bit"])
@pytest.mark.parametrize("latent", [False, True])
def test_100_repeats_give_the_same_bits(latent, precision):
    kv_lens = [100 + i * 1571 % 4000 for i in range(60)]
    batch = (latent_batch if latent else Batch.random)("cuda", kv_lens, [9, 70] * 30, cache_dtype=E4M3)
    arguments, operator = batch.paged(16), mla if latent else None
    first = as_bytes(attend(arguments, operator, precision=precision)[0])
    assert all(torch.equal(as_bytes(attend(arguments, operator, precision=precision)[0]), first) for _ in range(100))
