"""`indices`, against attention under the mask that they mean."""

import pytest
import torch

import neve
from tests.support.batches import Batch, assert_unattended, attend, draw_indices, offsets
from tests.support.latent import E4M3, LATENT_SCALE, latent_batch, make_packable, mla
from tests.support.memory import assert_same_bits

MIXED = {"kv_lens": [1, 63, 700, 0, 130, 300], "q_lens": [1, 1, 1, 1, 0, 9]}


def check_latent(batch, count, page_size=64, packed=False, **options):
    indices, masks = draw_indices(batch, count)
    results = attend(batch.paged(page_size), mla, indices=indices, packed=packed, **options)
    batch.assert_matches(*results, masks=masks, scale=LATENT_SCALE, **options)


@pytest.mark.curated
@pytest.mark.parametrize(("heads", "count"), [(16, 1), (16, 200), (64, 64), (128, 129)])
@pytest.mark.parametrize("cache", ["plain", "fp8", "packed"])
def test_latent_heads(device, heads, count, cache):
    batch = latent_batch(device, **MIXED, heads=heads, cache_dtype=E4M3 if cache == "fp8" else None)
    check_latent(make_packable(batch) if cache == "packed" else batch, count, packed=cache == "packed")


@pytest.mark.curated
@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=str)
@pytest.mark.parametrize(("heads", "width"), [((8, 2), 128), ((16, 2), 256), ((3, 3), 64), ((64, 1), 512)], ids=str)
def test_grouped_heads(device, heads, width, cache_dtype):
    batch = Batch.random(device, **MIXED, heads=heads, width=width, cache_dtype=cache_dtype)
    indices, masks = draw_indices(batch, 150)
    batch.assert_matches(*attend(batch.paged(flat=True), indices=indices), masks=masks)


@pytest.mark.parametrize(
    "options", [{"causal": False}, {"window": (90, 2), "causal": False}, {"softcap": 3.0}], ids=str
)
def test_the_other_options_still_apply(device, options):
    batch = Batch.random(device, **MIXED)
    indices, masks = draw_indices(batch, 150)
    options |= {"sinks": torch.randn(8, device=device), "k_scale": 0.5, "v_scale": 2.0}
    batch.assert_matches(*attend(batch.paged(), indices=indices, **options), masks=masks, **options)


def test_a_key_that_is_listed_twice_counts_twice(device):
    batch = Batch.random(device, [40])
    chosen = Batch(batch.q, *([rows[0][[7, 3, 7]]] for rows in (batch.k, batch.v)))
    chosen.assert_matches(*attend(batch.paged(), indices=torch.tensor([[7, -1, 3, 7]], device=device)))


def test_keys_that_are_not_listed_may_be_nan(device):
    batch = latent_batch(device, [500])
    indices, masks = draw_indices(batch, 100)
    expected = attend(batch.paged(), mla, indices=indices)
    batch.k[0][~masks[0][0]] = torch.nan
    assert_same_bits(attend(batch.paged(), mla, indices=indices), expected)


def test_rows_that_no_request_owns_are_zeros(device):
    batch = Batch.random(device, [300, 200], [2, 3])
    indices, masks = draw_indices(batch, 150)
    arguments, sinks = batch.paged(), torch.zeros(8, device=device)
    arguments |= {name: torch.cat([x[:2], x, x[:1]]) for name, x in (("q", arguments["q"]), ("indices", indices))}
    arguments |= {name: torch.cat([arguments[name]] * 2) for name in ("page_table", "kv_lens")}
    out, lse = attend(arguments | {"q_offsets": torch.tensor([2, 4, 7, 0, 0], device=device)}, sinks=sinks)
    batch.assert_matches(out[2:7], lse[2:7], masks=masks, sinks=sinks)
    assert_unattended(out[[0, 1, 7]], lse[[0, 1, 7]])


@pytest.mark.gpu
@pytest.mark.curated
@pytest.mark.parametrize(
    ("kv_lens", "q_lens", "heads", "count"),
    [
        pytest.param([5000] * 3, None, 128, 2048, id="split"),
        pytest.param([900, 700], [601, 100], 16, 256, id="prompts"),
        pytest.param([90 + i for i in range(301)], None, 16, 64, id="many"),
        pytest.param([90 + i for i in range(100)], [i % 4 for i in range(100)], 16, 200, id="drafts"),
    ],
)
def test_schedules(gpu, kv_lens, q_lens, heads, count):
    check_latent(latent_batch(gpu, kv_lens, q_lens, heads), count)


def test_batch_invariant_bits_do_not_depend_on_the_batch(device):
    batch = latent_batch(device, [900, 300, 50], [2, 1, 7])
    indices, _ = draw_indices(batch, 500)
    alone = attend(batch.select([0]).paged(), mla, indices=indices[:2], batch_invariant=True)
    assert_same_bits([x[:2] for x in attend(batch.paged(), mla, indices=indices, batch_invariant=True)], alone)


def test_the_three_steps_choose_what_torch_chooses(device):
    """Integers make the scores exact, so that the choices can be compared."""
    batch, heads = latent_batch(device, [300], [20]), 8
    generator = torch.Generator(device).manual_seed(0)
    q, keys, weights = (
        torch.randint(-3, 4, shape, generator=generator, device=device).bfloat16()
        for shape in ((20, heads, 128), (300, 128), (20, heads))
    )
    table, kv_lens, q_offsets = (
        torch.arange(300, device=device)[None],
        torch.tensor([300], device=device),
        offsets([20], device),
    )
    scores = neve.index_scores(q, weights, keys[:, None], table, kv_lens, q_offsets=q_offsets)
    results = attend(batch.paged(), mla, indices=neve.top_k_indices(scores, 64))

    exact = (weights.double()[..., None] * (q.double() @ keys.double().T).relu()).sum(1)
    exact = exact.masked_fill(torch.ones_like(exact).triu(281).bool(), -torch.inf)
    best = exact.sort(descending=True, stable=True).indices[:, :64]
    batch.assert_matches(*results, masks=[torch.zeros_like(exact).scatter(1, best, 1).bool()], scale=LATENT_SCALE)
