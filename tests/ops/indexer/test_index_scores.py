"""The indexer's scores, against their formula in float64."""

import pytest
import torch

import neve
from neve import UnsupportedError
from tests.support.batches import Batch
from tests.support.latent import E4M3
from tests.support.memory import Embedded, poisoned

MIXED = {"kv_lens": [1, 255, 257, 0, 700, 130, 600], "q_lens": [1, 1, 2, 1, 0, 33, 70]}


def indexer_arguments(batch, page_size=64):
    arguments = batch.paged(page_size)
    q, cache, _ = (arguments.pop(name) for name in ("q", "k_cache", "v_cache"))
    weights = torch.randn(q.shape[:2], device=q.device)
    return arguments | {"q": q.to(cache.dtype), "weights": weights, "key_cache": cache[:, :, 0]}


def assert_matches(batch, arguments, scores):
    """Sums are in float32, and FP8's tensor cores keep 2^-11 of the sum of the products' magnitudes."""
    q, weights, lengths = arguments["q"], arguments["weights"], [len(q) for q in batch.q]
    tolerance = 2**-11 if q.dtype == E4M3 else 2**-18
    for own_q, own_weights, own, keys in zip(*(x.split(lengths) for x in (q, weights, scores)), batch.k, strict=True):
        own_q, own_weights, keys = own_q.double(), own_weights.double()[..., None], keys[:, 0].double()
        seen = torch.ones_like(own, dtype=torch.bool).tril(len(keys) - len(own))
        assert own[~seen].isneginf().all()
        error = own[:, : len(keys)] - (own_weights * (own_q @ keys.T).relu()).sum(1)
        allowed = tolerance * (own_weights.abs() * (own_q.abs() @ keys.abs().T)).sum(1)
        assert (error.abs() <= allowed)[seen[:, : len(keys)]].all()


def check(batch, page_size=64):
    arguments = indexer_arguments(batch, page_size)
    out = Embedded(poisoned((len(arguments["q"]), max(map(len, batch.k)) + 300), torch.float32, batch.q[0].device))
    assert_matches(batch, arguments, neve.index_scores(**arguments, out=out.view))
    out.assert_guards_intact()


def test_a_worked_example(device):
    q, keys = torch.zeros(2, 2, 16, dtype=torch.bfloat16), torch.zeros(1, 4, 16, dtype=torch.bfloat16)
    q[:, 0, 0], q[:, 1, 0], keys[0, :, 0] = 1, -2, torch.tensor([3, -1, 5, 7])
    weights, table, kv_lens = torch.tensor([[1.0, 10.0], [-1.0, 0.5]]), torch.tensor([[0]]), torch.tensor([3])
    given = (x.to(device) for x in (q, weights, keys, table, kv_lens))
    scores = neve.index_scores(*given, q_offsets=torch.tensor([0, 2], device=device))
    assert scores.tolist() == [[3, 20, -torch.inf, -torch.inf], [-3, 1, -5, -torch.inf]]


@pytest.mark.curated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, E4M3], ids=str)
@pytest.mark.parametrize(("heads", "width"), [(64, 128), (32, 128), (4, 256), (16, 256), (40, 160), (1, 32)])
def test_every_variant(device, dtype, heads, width):
    check(Batch.random(device, **MIXED, heads=(heads, 1), width=width, cache_dtype=dtype))


@pytest.mark.parametrize("page_size", [1, 5, 300])
def test_any_page_size(device, page_size):
    check(Batch.random(device, **MIXED, heads=(8, 1)), page_size)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kv_lens", "q_lens"),
    [([60_000, *range(100)], None), ([3000, *[50] * 70], [1500, *[3] * 70])],
    ids=["decode", "prompt"],
)
def test_more_work_than_blocks(kv_lens, q_lens):
    check(Batch.random("cuda", kv_lens, q_lens, heads=(32, 1), cache_dtype=E4M3))


def test_scales_limits_and_absent_pages(device):
    batch = Batch.random(device, [600], [5], heads=(8, 1))
    arguments = indexer_arguments(batch)
    keys, pages = torch.arange(640, device=device), arguments["page_table"][0].long()
    everything = neve.index_scores(**arguments, lens=torch.full([5], 10**6, device=device))
    assert everything[:, :600].isfinite().all()

    scales = torch.rand(arguments["key_cache"].shape[:2], device=device)
    expected = everything * scales[pages].flatten()
    arguments["page_table"][0, 2] = -1
    expected[:, 128:192] = -torch.inf
    starts, lens = (torch.tensor(x, device=device) for x in ([0, 300, -4, 9, 599], [600, 301, 200, 9, 700]))
    seen = (keys >= starts[:, None]) & (keys < lens[:, None].clamp(max=600))
    arguments |= {"key_scales": scales, "starts": starts, "lens": lens}
    assert torch.equal(neve.index_scores(**arguments), expected.where(seen, -torch.inf))
    kept = neve.index_scores(**arguments, fill=False, out=torch.full_like(expected, 7))
    assert torch.equal(kept, expected.where(seen, 7))


def test_tokens_that_no_request_owns_see_nothing(device):
    batch = Batch.random(device, [40, 9, 70], [3, 0, 2], heads=(8, 1))
    arguments = indexer_arguments(batch)
    padded = {name: torch.cat([arguments[name]] * 3) for name in ("q", "weights")}
    scores = neve.index_scores(**arguments | padded | {"q_offsets": torch.tensor([5, 8, 0, 10], device=device)})
    assert_matches(batch, arguments, scores[5:10])
    assert scores[:5].isneginf().all() and scores[10:].isneginf().all()


@pytest.mark.parametrize(
    ("heads", "width", "message"),
    [(65, 128, "heads in q is 65"), (8, 272, "head dim of q is 272"), (8, 20, "multiple of 16 bytes")],
)
def test_the_gpus_limits(heads, width, message):
    arguments = indexer_arguments(Batch.random("cpu", [9], heads=(heads, 1), width=width))
    with pytest.raises(UnsupportedError, match=message):
        neve.index_scores(**{name: x.to("meta") for name, x in arguments.items()})
