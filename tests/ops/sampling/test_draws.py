"""How tokens are drawn from what the filters keep."""

import pytest
import torch

import neve
from neve.ops.sampling.random import philox
from tests.support.graphs import capture
from tests.support.memory import assert_same_bits
from tests.support.rows import every_dtype
from tests.support.sampling import expected_probs, follows, noise

# Directly, by a first proposal, by later ones, and after all have failed.
WAYS = [
    {},
    {"temperature": 2.0},
    {"top_k": 30},
    {"top_k": 100, "top_p": 0.8, "temperature": 1.3},
    {"top_k": 2100, "top_p": 0.9, "order": "joint"},
    {"top_p": 0.9},
    {"top_p": 0.4},
    {"top_p": 0.05, "temperature": 3.0},
    {"min_p": 0.05},
    {"min_p": 0.5, "temperature": 3.0},
    {"min_p": 0.02, "top_p": 0.7, "order": "min_p_first"},
]
every_way = pytest.mark.parametrize("filters", WAYS, ids=str)


def seeds(count, device, first=0):
    return torch.arange(first, first + count, device=device)


def test_philox_gives_its_published_answers():
    """From the known-answer file of D. E. Shaw Research's Random123."""
    words = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]
    for counter, key, answer in (
        ([0] * 4, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([2**32 - 1] * 4, -1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (words, 0x299F31D0_A4093822, "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ):
        assert " ".join(f"{x:08x}" for x in philox(torch.tensor(counter), torch.tensor(key))) == answer


@every_way
@pytest.mark.no_memcheck
def test_draws_follow_the_distribution_and_a_planted_bias_does_not(device, filters):
    draws, row = (200_000, 1.5 * noise(2200)) if device != "cpu" else (12_000, 1.5 * noise(300))
    logits, expected = row.to(device).expand(draws, -1), expected_probs(row, **filters)
    ids = neve.sample(logits, **filters, seed=seeds(draws, device), position=0)
    assert follows(ids, expected)
    # As if one draw in 16 gave up, and took the likeliest token.
    ids[::16] = row.argmax()
    assert not follows(ids, expected)


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}, {"top_k": 5000}], ids=str)
def test_draws_follow_the_distribution_of_a_whole_vocabulary(filters):
    row, draws = 3 * noise(151936), 40_000
    logits, expected = row.cuda().expand(draws, -1), expected_probs(row, **filters)
    assert follows(neve.sample(logits, **filters), expected)
    assert not follows(neve.sample(logits, **filters, temperature=0.9), expected)


@pytest.mark.gpu
@every_way
def test_the_kernel_draws_the_tokens_of_the_reference(filters):
    logits, seed = 2 * noise(60, 5003), seeds(60, "cpu", 2**40)
    expected, expected_logprobs = neve.sample(logits, **filters, seed=seed, position=-seed, return_logprob=True)
    ids, logprobs = neve.sample(logits.cuda(), **filters, seed=seed.cuda(), position=-seed.cuda(), return_logprob=True)
    assert_same_bits(ids, expected)
    torch.testing.assert_close(logprobs.cpu(), expected_logprobs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("apart", [1, 1100], ids=["in one chunk", "in chunks of their own"])
@pytest.mark.parametrize(("top_p", "kept"), [(0.5, 1), (0.5001, 2), (0.75, 2), (0.7501, 3), (0.875, 3), (0.8751, 4)])
def test_a_proposal_is_judged_exactly_at_the_edge_of_top_p(device, apart, top_p, kept):
    row, places = torch.zeros(3500, device=device), [3 + apart * i for i in range(4)]
    row[places] = torch.tensor([1 / 2, 1 / 4, 1 / 8, 1 / 8], device=device)
    ids = neve.sample(row.expand(200, -1), top_p=top_p, from_probs=True, seed=seeds(200, device), position=0)
    assert ids.unique().tolist() == places[:kept]


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_top_p_parts_the_ties_of_a_long_row_at_the_right_id():
    """The last id that is kept lies inside a run of four, and beyond the chunks that a warp lists at once."""
    row, kept, draws = torch.full((140_000,), -torch.inf), 4001, 100_000
    row[-8192:] = 0
    ids = neve.sample(row.cuda().expand(draws, -1), top_p=kept / 8192, seed=seeds(draws, "cuda"), position=0)
    assert ids.unique().tolist() == list(range(len(row) - 8192, len(row) - 8192 + kept))


@every_way
def test_the_logprob_is_that_of_the_draw_and_changes_no_token(device, filters):
    logits, seed = 2 * noise(12, 3000), seeds(12, device)
    ids, logprobs = neve.sample(logits.to(device), **filters, seed=seed, position=0, return_logprob=True)
    assert_same_bits(neve.sample(logits.to(device), **filters, seed=seed, position=0), ids)
    expected = torch.stack([expected_probs(row, **filters)[id] for row, id in zip(logits, ids.tolist(), strict=True)])
    torch.testing.assert_close(logprobs.cpu().double(), expected.log(), rtol=1e-5, atol=1e-6)


@every_dtype
def test_a_seeded_token_depends_on_neither_its_batch_nor_its_dtype(device, dtype):
    logits = (3 * noise(150, 2504)).to(device, dtype)
    options = {
        "temperature": torch.tensor([0, 0.7, 1, 1.5, 1], device=device).repeat(30),
        "top_k": torch.tensor([0, 40, 2200], device=device).repeat(50),
        "top_p": torch.tensor([0.9, 1.0], device=device).repeat(75),
        "seed": seeds(150, device),
        "position": seeds(150, device, 1000),
    }
    whole = neve.sample(logits, **options, return_logprob=True)
    assert torch.equal(whole[0][::5], logits[::5].argmax(-1))
    for rows in ([3], [149, 0, 77], range(149, 100, -1)):
        own = {name: values[list(rows)] for name, values in options.items()}
        # Off the alignment of the whole batch, too.
        shifted = torch.nn.functional.pad(logits[list(rows)].float(), (1, 0))[:, 1:]
        assert_same_bits(neve.sample(shifted, **own, return_logprob=True), [x[list(rows)] for x in whole])


@pytest.mark.no_memcheck
def test_seeds_and_positions_are_independent(device):
    logits, uniform = torch.zeros(6000, 16, device=device), torch.full((256,), 1 / 256)
    count, same = seeds(6000, device), torch.full((6000,), 7, device=device)
    for (seed, position), (next_seed, next_position) in (
        ((same, 2 * count), (same, 2 * count + 1)),
        ((count, same), (count + 2**32, same)),
        ((count, same), (same, count)),
    ):
        first = neve.sample(logits, seed=seed, position=position)
        assert follows(16 * first + neve.sample(logits, seed=next_seed, position=next_position), uniform)


def test_randomness_comes_from_torchs_generators(device):
    logits = torch.zeros(64, 1000, device=device)
    torch.manual_seed(1)
    first, second = neve.sample(logits), neve.sample(logits)
    assert len(first.unique()) > 50 and (first == second).sum() < 5
    torch.manual_seed(1)
    own = [neve.sample(logits, generator=torch.Generator(device).manual_seed(2)) for _ in range(2)]
    assert torch.equal(*own) and (own[0] == first).sum() < 5
    assert torch.equal(neve.sample(logits), first)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_a_replayed_graph_draws_anew_and_can_be_reseeded():
    logits = torch.zeros(64, 1000, device="cuda")
    neve.sample(logits)
    graph, ids = capture(lambda: neve.sample(logits))

    def run():
        torch.manual_seed(3)
        return torch.stack([graph.replay() or ids.clone() for _ in range(200)])

    first = run()
    assert len(first.unique(dim=0)) == 200 and first.unique(dim=1).shape[1] == 64
    assert follows(first, torch.full((1000,), 1e-3))
    assert torch.equal(run(), first)


@pytest.mark.no_memcheck
def test_compiled_code_draws_anew(device):
    sample = torch.compile(lambda logits: neve.sample(logits, top_k=500, top_p=0.9), fullgraph=True, dynamic=True)
    first, second = (sample(torch.zeros(64, 1000, device=device)) for _ in range(2))
    assert (first == second).sum() < 5 and 400 < first.max() < 450


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("probs", [False, True])
def test_row_indices(device, dtype, probs):
    one_hot = torch.eye(9, device=device)[5:8]
    rows = torch.tensor([2, 2, 0, 1, 0, 3, -1, torch.iinfo(dtype).min], dtype=dtype, device=device)
    out = torch.empty(8, dtype=dtype, device=device)
    ids, logprobs = neve.sample(
        one_hot if probs else one_hot.log(), rows=rows, from_probs=probs, keep_ties=True, out=out, return_logprob=True
    )
    assert ids is out and ids.tolist() == [7, 7, 5, 6, 5, 0, 0, 0]
    assert logprobs.isnan().tolist() == [False] * 5 + [True] * 3


@pytest.mark.no_memcheck
@pytest.mark.parametrize("filters", [{}, {"top_k": 20}, {"top_p": 0.7}, {"min_p": 0.1}], ids=str)
def test_draws_from_probabilities_that_do_not_add_up_to_one(device, filters):
    logits, rows = 2 * noise(2, 300), torch.ones(10_000, dtype=torch.int32, device=device)
    ids = neve.sample(
        logits.exp().to(device),
        rows=rows,
        from_probs=True,
        keep_ties=True,
        **filters,
        seed=seeds(len(rows), device),
        position=0,
    )
    assert follows(ids, expected_probs(logits[1], **filters))


@pytest.mark.no_memcheck
@pytest.mark.parametrize("probs", [False, True])
@pytest.mark.parametrize("filters", [x for x in WAYS if "temperature" not in x] + [{"top_p": 0.02}], ids=str)
def test_the_peers_draws_reach_every_tie(device, probs, filters):
    logits = (1.5 * noise(1, 6000 if device != "cpu" else 600)).round()
    rows = torch.zeros(20_000 if device != "cpu" else 3000, dtype=torch.int32, device=device)
    x = (logits.exp() if probs else logits).to(device)
    ids = neve.sample(
        x, rows=rows, from_probs=probs, keep_ties=True, **filters, seed=seeds(len(rows), device), position=0
    )
    assert follows(ids, expected_probs(logits[0], **filters, keeps_ties=True))


def test_a_plain_integer_is_every_rows_position(device):
    logits, seed = noise(50, 4, 300).to(device), seeds(50, device)
    drafted = logits[:, :3].argmax(-1)

    def draw(position):
        tokens = neve.verify_draft(logits, drafted, seed=seed, position=position)[0]
        return neve.sample(logits[:, 0], seed=seed, position=position), tokens

    for step in (0, 1, 2**40):
        assert_same_bits(draw(step), draw(torch.full_like(seed, step)))
    assert (draw(0)[0] != draw(1)[0]).sum() > 40
