"""Latent attention, against plain attention with one KV head."""

import pytest
import torch

from tests.support.batches import attend
from tests.support.latent import E4M3, LATENT_SCALE, latent_batch, make_packable, mla
from tests.support.memory import as_bytes, assert_same_bits, needs_gpu_memory

MIXED = {"kv_lens": [1, 63, 64, 65, 700, 0, 130, 300], "q_lens": [1, 1, 1, 2, 1, 1, 0, 5]}
# With so many heads MIXED has under 16 rows for a request, and on Hopper takes the kernel for few heads.
FEW = 10
E5M2 = torch.float8_e5m2


def check(batch, arguments=None, **options):
    results = attend(arguments or batch.paged(64), mla, **options)
    options.pop("packed", None)
    batch.assert_matches(*results, scale=LATENT_SCALE, **options)
    return results


@pytest.mark.curated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("heads", [1, FEW, 16, 20, 32, 64, 128])
def test_any_number_of_heads(device, heads, dtype):
    check(latent_batch(device, **MIXED, heads=heads, dtype=dtype))


@pytest.mark.curated
@pytest.mark.parametrize("page_size", [1, 8, 16, 100, 256])
@pytest.mark.parametrize("heads", [FEW, 16])
def test_the_layout_does_not_change_a_bit(device, page_size, heads):
    batch = latent_batch(device, **MIXED, heads=heads)
    assert_same_bits(attend(batch.paged(page_size, flat=True), mla, separate=True), check(batch))


@pytest.mark.curated
@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=str)
@pytest.mark.parametrize("widths", [(256, 64), (512, 0), (256, 0), (384, 32), (64, 16)], ids=str)
@pytest.mark.parametrize("heads", [FEW, 20])
def test_other_widths(device, widths, cache_dtype, heads):
    batch = latent_batch(device, **MIXED, heads=heads, widths=widths, cache_dtype=cache_dtype)
    assert_same_bits(attend(batch.paged(3), mla), check(batch))


@pytest.mark.curated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("cache_dtype", "heads"), [(E4M3, FEW), (E4M3, 16), (E4M3, 128), (E5M2, FEW), (E5M2, 16)], ids=str
)
def test_an_fp8_cache_with_one_scale(device, dtype, cache_dtype, heads):
    batch = latent_batch(device, **MIXED, heads=heads, dtype=dtype, cache_dtype=cache_dtype)
    scale = torch.tensor(0.75, device=device)
    by_pages = check(batch, k_scale=scale, v_scale=scale)
    assert_same_bits(attend(batch.paged(1), mla, separate=True, k_scale=0.75, v_scale=0.75), by_pages)


@pytest.mark.curated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("page_size", "rope_width"), [(64, 64), (5, 64), (16, 0)])
@pytest.mark.parametrize("heads", [FEW, 32])
def test_a_packed_cache(device, dtype, page_size, rope_width, heads):
    batch = make_packable(latent_batch(device, **MIXED, heads=heads, dtype=dtype, widths=(512, rope_width)))
    check(batch, batch.paged(page_size), packed=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads", [FEW, 16])
def test_sinks(device, causal, heads):
    check(latent_batch(device, **MIXED, heads=heads), sinks=torch.linspace(-3, 9, heads, device=device), causal=causal)


def test_a_page_out_of_range_is_masked(device):
    batch = latent_batch(device, [300])
    arguments, present = batch.paged(64), torch.arange(300, device=device) // 64 != 2
    arguments["page_table"][0, 2] = -1
    batch.assert_matches(*attend(arguments, mla), masks=[present], scale=LATENT_SCALE)


@pytest.mark.parametrize("rise", [-0.2, -0.01, 0.01, 0.2])
def test_logits_that_drift_along_the_keys(device, rise):
    batch = latent_batch(device, [900], heads=64)
    batch.q[0][..., -1] = 16
    batch.k[0][..., -1] = rise * torch.arange(900, device=device)[:, None]
    check(batch, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("keys", "rise"), [(900, -0.2), (900, 0.01), (900, 0.2), (17000, 0.0)])
def test_few_heads_through_all_their_keys_in_one_piece(gpu, dtype, keys, rise):
    """With `indices` they keep their own kernel under `batch_invariant`, and 17,000 keys take two segments."""
    batch = latent_batch(gpu, [keys], heads=16, dtype=dtype)
    batch.q[0][..., -1] = 16
    batch.k[0][..., -1] = rise * torch.arange(keys, device=gpu)[:, None]
    results = attend(batch.paged(64), mla, indices=torch.arange(keys, device=gpu)[None], batch_invariant=True)
    batch.assert_matches(*results, scale=LATENT_SCALE)


def test_batch_invariant_bits_do_not_depend_on_the_batch(device):
    batch = latent_batch(device, [3000, *range(3, 600, 30)], [2] + [1] * 20)
    alone = check(batch.select([0]), batch_invariant=True)
    last = attend(batch.select([*range(1, 21), 0]).paged(64), mla, batch_invariant=True)
    assert_same_bits([x[-2:] for x in last], alone)


@pytest.mark.gpu
@pytest.mark.curated
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    "kv_lens", [[6000], [5000, *[130] * 30], [i * 37 % 200 for i in range(300)]], ids=["long", "skewed", "many"]
)
def test_schedules(gpu, kv_lens, heads):
    check(latent_batch(gpu, kv_lens, heads=heads))


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("heads", [16, 128])
def test_200_repeats_give_the_same_bits(heads):
    arguments = latent_batch("cuda", [100 + i * 1571 % 4000 for i in range(90)], heads=heads).paged(64)
    first = as_bytes(mla(**arguments, causal=True))
    assert all(torch.equal(as_bytes(mla(**arguments, causal=True)), first) for _ in range(200))


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_pages_past_four_billion_elements():
    needs_gpu_memory(10)
    batch = latent_batch("cuda", [100])
    arguments = batch.paged(64)
    pool = torch.zeros(116600, 64, 1, 576, dtype=torch.bfloat16, device="cuda")
    table = torch.tensor([[58255, 116509]], device="cuda")
    pool[table[0]] = arguments["k_cache"][arguments["page_table"][0].long()]
    assert_same_bits(attend({**arguments, "k_cache": pool, "page_table": table}, mla), check(batch, arguments))
