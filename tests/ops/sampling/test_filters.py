"""Which tokens the filters keep."""

import pytest
import torch

import neve
from neve.ops.extras.mask_logits import mask_logits
from tests.support.accuracy import assert_within_bound
from tests.support.memory import Embedded, assert_same_bits, poisoned, poisoned_allocations
from tests.support.rows import every_dtype
from tests.support.sampling import ORDERS, expected_probs, kept_ids, noise, top_p_between_tokens

INF, NAN = torch.inf, torch.nan
# Below a run, a chunk and one more, odd, more than can be held, and with several chunks to a thread.
VOCABULARIES = [1, 3, 129, 1003, 4100, 50257, 128256, 262144, 300001]
SHAPES = {
    "usual": lambda x: 3 * x,
    "flat": lambda x: x / 10,
    "peaked": lambda x: 12 * x,
    "ties": lambda x: (2 * x).round(),
    "equal": lambda x: 0 * x,
    "sorted": lambda x: 3 * x.sort(descending=True).values,
    "masked": lambda x: (3 * x).where((x.roll(1) > 1.5) | (x == x.max()), -INF),
    "offset": lambda x: 2 * x - 1000,
}
FILTERS = [
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 1500},
    {"top_k": 20000},
    {"top_p": 0.9},
    {"top_p": 0.02},
    {"min_p": 0.03},
    {"top_k": 50, "top_p": 0.9, "temperature": 0.7},
    {"top_k": 3000, "top_p": 0.7, "min_p": 0.003},
    {"top_p": 0.6, "min_p": 0.011, "temperature": 1.5},
]


def renormalize(probs, **filters):
    return neve.sampling_probs(probs, from_probs=True, keep_ties=True, **filters)


def support(probs):
    return probs.nonzero()[:, -1].tolist()


def by_row(settings, device):
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    return {name: torch.tensor([x.get(name, off) for x in settings], device=device) for name, off in defaults.items()}


def check_supports(row, device, order):
    settings = [{**filters, "order": order} for filters in FILTERS]
    settings = [x | {"top_p": top_p_between_tokens(row, **x)} if "top_p" in x else x for x in settings]
    logits, options = row.to(device).expand(len(settings), -1), {**by_row(settings, device), "order": order}
    with poisoned_allocations():
        masked, probs = mask_logits(logits, **options).cpu(), neve.sampling_probs(logits, **options).cpu()
        ids = neve.sample(logits, **options, seed=torch.arange(len(settings), device=device), position=0).cpu()
    for i, filters in enumerate(settings):
        kept, with_ties = torch.zeros(2, len(row), dtype=torch.bool)
        kept[kept_ids(row, **filters)] = with_ties[kept_ids(row, **filters, keeps_ties=True)] = True
        assert torch.equal(masked[i], row.where(with_ties, -INF)), filters
        assert kept[ids[i]] and not probs[i, ~kept].any(), filters
        torch.testing.assert_close(probs[i].double(), expected_probs(row, **filters), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_the_support_is_exact_at_any_vocabulary(device, vocabulary):
    check_supports(3 * noise(vocabulary), device, "top_k_first")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_support_is_exact_for_any_distribution(device, shape, order):
    check_supports(SHAPES[shape](noise(32000)), device, order)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("vocabulary", [1003, 32000])
def test_the_support_is_exact_in_16_bits(device, dtype, vocabulary):
    check_supports((3 * noise(vocabulary)).to(dtype), device, "joint")


@pytest.mark.parametrize(
    ("filters", "counts"), [({"top_k": 4, "top_p": 0.86}, (3, 3, 4)), ({"top_p": 0.86, "min_p": 0.2}, (4, 3, 4))]
)
def test_the_three_orders_on_a_worked_case(device, filters, counts):
    probs = torch.tensor([[0.4, 0.2, 0.15, 0.09, 0.06, 0.05, 0.05]], device=device)
    for order, count in zip(ORDERS, counts, strict=True):
        assert support(neve.sampling_probs(probs.log(), **filters, order=order)) == list(range(count))
        assert support(renormalize(probs, **filters, order=order)) == list(range(count))


def test_the_default_order_is_that_of_transformers(device):
    transformers = pytest.importorskip("transformers")
    expected = logits = 3 * noise(20, 1003)
    for name, value in {"Temperature": 0.8, "TopK": 40, "TopP": 0.9, "MinP": 0.02}.items():
        expected = getattr(transformers, f"{name}LogitsWarper")(value)(None, expected)
    probs = neve.sampling_probs(logits.to(device), temperature=0.8, top_k=40, top_p=0.9, min_p=0.02)
    torch.testing.assert_close(probs.cpu(), expected.softmax(-1), rtol=1e-5, atol=0)


@every_dtype
@pytest.mark.parametrize("vocabulary", [5, 1003, 128256])
def test_without_filters_it_is_a_softmax(device, dtype, vocabulary):
    logits, temperature = (4 * noise(6, vocabulary)).to(device, dtype), torch.linspace(0.5, 2, 6, device=device)
    out = Embedded(poisoned(logits.shape, torch.float32, device))
    assert neve.sampling_probs(logits, temperature=temperature, out=out.view) is out.view
    out.assert_guards_intact()
    exact, plain = ((logits.to(x) / temperature[:, None]).softmax(-1) for x in (torch.float64, torch.float32))
    assert_within_bound(out.view, exact, plain)


def test_the_probabilities_may_replace_the_logits(device):
    logits = noise(5, 9000).to(device)
    expected = neve.sampling_probs(logits, top_p=0.8)
    assert_same_bits(neve.sampling_probs(logits, top_p=0.8, out=logits), expected)


@pytest.mark.parametrize(
    ("row", "k", "kept", "with_ties"),
    [
        ([4, 7, 7, 7, 9, 0], 3, [1, 2, 4], [1, 2, 3, 4]),
        ([1] * 1000, 1, [0], list(range(1000))),
        ([-0.0, 0.0, -0.0, 0.0], 3, [0, 1, 2], [0, 1, 2, 3]),
    ],
)
def test_ties_go_to_the_lower_id_but_the_peers_keep_all(device, row, k, kept, with_ties):
    logits = torch.tensor([row], dtype=torch.float32, device=device)
    assert support(mask_logits(logits, top_k=k).isfinite()) == with_ties
    assert support(neve.sampling_probs(logits, top_k=k)) == kept
    assert support(renormalize(logits.softmax(-1), top_k=k)) == with_ties
    assert neve.sample(logits.expand(200, -1), top_k=k).unique().tolist() == kept


def test_top_p_at_its_ends(device):
    probs = torch.tensor([[0.5, 0.25, 0.125, 0.125]], device=device)
    cases = {0: [1, 0, 0, 0], 1e-9: [1, 0, 0, 0], 0.7: [2 / 3, 1 / 3, 0, 0], 1: [0.5, 0.25, 0.125, 0.125]}
    for top_p, expected in cases.items():
        for result in (renormalize(probs, top_p=top_p), neve.sampling_probs(probs.log(), top_p=top_p)):
            torch.testing.assert_close(result[0].tolist(), [float(x) for x in expected], rtol=1e-6, atol=0)
    assert support(renormalize(probs, top_p=0.75)) == [0, 1]
    tail = torch.tensor([[1.0] + [1e-10] * 30], device=device)
    torch.testing.assert_close(renormalize(tail, top_p=1.0), tail, rtol=1e-6, atol=0)
    torch.testing.assert_close(neve.sampling_probs(tail.log(), top_p=1.0), tail, rtol=1e-5, atol=0)


def test_a_temperature_of_zero_is_greedy(device):
    logits = noise(9, 5000).mul(2).round().to(device)
    assert torch.equal(neve.sample(logits, temperature=0), logits.argmax(-1))
    one_hot = torch.nn.functional.one_hot(logits.argmax(-1), 5000).float()
    assert torch.equal(neve.sampling_probs(logits, temperature=0, top_p=0.5, min_p=0.1), one_hot)


@pytest.mark.parametrize("k", [1, 3, 50])
def test_a_masked_token_is_never_drawn(device, k):
    logits = torch.full((4099,), -INF)
    logits[[7, 2050, 4098]] = torch.tensor([1.0, 1.5, 0.5])
    drawn = neve.sample(logits.to(device).expand(300, -1), top_k=k).unique().tolist()
    assert drawn == ([2050] if k == 1 else [7, 2050, 4098])


@pytest.mark.parametrize("temperature", [1e-40, 1e-5, 1.0, 1e30])
def test_the_largest_logits_make_no_nan(device, temperature):
    logits = torch.tensor([[-3e38, 0, 3e38, -INF]], device=device)
    for filters in ({}, {"top_k": 3}, {"top_p": 0.9}, {"min_p": 1e-30}):
        assert neve.sampling_probs(logits, temperature=temperature, **filters).tolist() == [[0, 0, 1, 0]]
        assert neve.sample(logits, temperature=temperature, **filters).tolist() == [2]


EVERY_SAMPLER = pytest.mark.parametrize(
    "filters", [{}, {"top_k": 5}, {"top_k": 3000}, {"top_p": 0.9}, {"min_p": 0.1}, {"top_k": 5, "top_p": 0.5}], ids=str
)


@EVERY_SAMPLER
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_no_distribution_gives_id_0_and_nan(device, filters, temperature):
    logits = noise(6, 50257)
    logits[0], logits[1, 50256], logits[2, 300], logits[3:5], logits[4, 50256] = NAN, NAN, NAN, -INF, -5
    logits, filters = logits.to(device), {**filters, "temperature": temperature}
    ids, logprobs = neve.sample(logits, **filters, return_logprob=True)
    assert ids[:5].tolist() == [0, 0, 0, 0, 50256]
    assert logprobs[:4].isnan().all() and logprobs[4] == 0 and logprobs[5].isfinite()
    probs = neve.sampling_probs(logits, **filters)
    assert probs[:4].isnan().all() and probs[4:].isfinite().all()


@EVERY_SAMPLER
@pytest.mark.parametrize("temperature", [0, 0.5, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_logit_that_overflowed_wins(device, filters, temperature, dtype):
    logits = noise(3, 50257).to(device, dtype)
    logits[0, 300], logits[1, 50256], logits[2, [9, 4000]] = INF, INF, INF
    ids = neve.sample(logits, **filters, temperature=temperature).tolist()
    probs = neve.sampling_probs(logits, **filters, temperature=temperature)
    assert ids[:2] == [300, 50256] and ids[2] in (9, 4000)
    assert probs[0, 300] == probs[1, 50256] == probs[2, [9, 4000]].sum() == 1 and probs.sum() == 3
    drafted = torch.tensor([[300, 50256]], device=device)
    assert neve.verify_draft(logits[None], drafted, **filters, temperature=temperature)[1] == 2


@EVERY_SAMPLER
def test_the_same_holds_for_probabilities(device, filters):
    probs = torch.zeros(4, 1003)
    probs[0], probs[1, 5], probs[1, 900], probs[3, 77] = NAN, 1, NAN, 1
    ids, logprobs = neve.sample(probs.to(device), from_probs=True, keep_ties=True, **filters, return_logprob=True)
    assert ids.tolist() == [0, 0, 0, 77] and logprobs.isnan().tolist() == [True, True, True, False]


def test_settings_out_of_range_on_the_device_are_clamped(device):
    logits = noise(700).to(device)
    pairs = [
        *(({"temperature": x}, {"temperature": 0.0}) for x in (-1.0, NAN)),
        *(({"top_k": x}, {}) for x in (-7, 700, 2**40)),
        *(({"top_p": x}, {}) for x in (1.5, NAN)),
        *(({"min_p": x}, {}) for x in (-1.0, NAN)),
        ({"top_p": -1.0}, {"top_k": 1}),
        ({"min_p": 9.0}, {"top_k": 1}),
    ]
    wild, tame = (neve.sampling_probs(logits.expand(len(x), -1), **by_row(x, device)) for x in zip(*pairs, strict=True))
    assert_same_bits(wild, tame)
    hottest = neve.sampling_probs(logits[None], temperature=torch.tensor(INF, device=device))
    torch.testing.assert_close(hottest, torch.full_like(hottest, 1 / 700))
