"""FlashInfer's samplers, and sgl-kernel's in both of their forms."""

import pytest
import torch

from neve.compat import flashinfer, sgl_kernel
from tests.support.graphs import capture, no_host_sync
from tests.support.sampling import expected_probs, follows, noise

OPS, DRAWS = torch.ops.sgl_kernel, 3000
# In halves, so that there are ties.
LOGITS = (3 * noise(60)).round() / 2
SAMPLERS = {
    "sampling_from_probs": {},
    "sampling_from_logits": {},
    "top_k_sampling_from_probs": {"top_k": 7},
    "top_p_sampling_from_probs": {"top_p": 0.7},
    "min_p_sampling_from_probs": {"min_p": 0.2},
    "top_k_top_p_sampling_from_probs": {"top_k": 7, "top_p": 0.4},
    "top_k_top_p_sampling_from_logits": {"top_k": 7, "top_p": 0.4},
}


def rows_for(name, device, count=DRAWS):
    return (LOGITS if name.endswith("logits") else LOGITS.softmax(0)).to(device).expand(count, -1)


def target(**filters):
    return expected_probs(LOGITS, **filters, keeps_ties=True)


@pytest.mark.parametrize(("name", "filters"), SAMPLERS.items())
def test_each_sampler_follows_its_distribution(device, name, filters):
    x, sampler = rows_for(name, device), getattr(flashinfer.sampling, name)
    ids = sampler(x, *filters.values())
    assert ids.dtype == torch.int32 and follows(ids, target(**filters))
    per_row = {key: torch.full((DRAWS,), value, device=device) for key, value in filters.items()}
    assert follows(sampler(x, **per_row, seed=2**64 - 1, offset=8), target(**filters))
    if len(filters) == 2:
        assert not torch.equal(target(**filters), target(**filters, order="joint"))
        assert follows(sampler(x, **filters, filter_apply_order="joint"), target(**filters, order="joint"))


def test_indices_choose_rows_and_their_filters(device):
    probs = torch.tensor([[0.6, 0.4, 0], [0, 0.3, 0.7], [float("nan")] * 3], device=device)
    indices, top_k = torch.tensor([1, 0, 2, 3] * 50, device=device), torch.tensor([2, 1, 1], device=device)
    ids, valid = flashinfer.top_k_sampling_from_probs(probs, top_k, indices, return_valid=True)
    assert ids.dtype == torch.int64 and [column.unique().tolist() for column in ids.view(-1, 4).T] == [
        [2],
        [0, 1],
        [0],
        [0],
    ]
    assert valid.tolist() == [True, True, False, False] * 50
    with pytest.raises(ValueError, match="probs contains NaN"):
        flashinfer.sampling_from_probs(probs, check_nan=True)
    with pytest.raises(ValueError, match="filter_apply_order"):
        flashinfer.top_k_top_p_sampling_from_probs(probs, 1, 0.5, filter_apply_order="top_p_first")


def test_seeds_and_generators_repeat_a_run(device):
    def draw(**source):
        return flashinfer.sampling_from_probs(rows_for("probs", device, 64), **source).tolist()

    seed, offset = torch.tensor([[5], [1]], device=device)
    assert draw(seed=5, offset=1) == draw(seed=seed, offset=offset) != draw(seed=5, offset=2) != draw(seed=6, offset=2)
    first, second = (draw(generator=torch.Generator(device).manual_seed(3)) for _ in range(2))
    assert first == second != draw()


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_sampling_is_captured_and_nothing_waits():
    logits, temperature = rows_for("logits", "cuda"), torch.full((DRAWS,), 2.0, device="cuda")

    def draw():
        return flashinfer.top_k_top_p_sampling_from_probs(flashinfer.softmax(logits, temperature), 7, 0.7)

    draw()
    with no_host_sync():
        draw()
    graph, ids = capture(draw)
    graph.replay()
    first = ids.clone()
    graph.replay()
    assert not torch.equal(first, ids) and follows(ids, target(temperature=2.0, top_k=7, top_p=0.7))


def test_distributions(device):
    logits, probs = rows_for("logits", device, 2), rows_for("probs", device, 2)
    raw = torch.empty(3, 2, 60, device=device)
    OPS.top_k_renorm_probs(probs, raw[0], None, 7)
    OPS.top_p_renorm_probs(probs, raw[1], torch.tensor([0.7, 0.7], device=device), 0.0)
    OPS.top_k_mask_logits(logits, raw[2], None, 7)
    for results, filters in (
        ([flashinfer.softmax(logits)], {}),
        ([flashinfer.softmax(logits, torch.tensor([0.5, 0.5], device=device))], {"temperature": 0.5}),
        ([flashinfer.top_k_renorm_probs(probs, 7), sgl_kernel.top_k_renorm_prob(probs, 7), raw[0]], {"top_k": 7}),
        ([flashinfer.top_p_renorm_probs(probs, 0.7), sgl_kernel.top_p_renorm_prob(probs, 0.7), raw[1]], {"top_p": 0.7}),
        ([flashinfer.top_k_mask_logits(logits, 7).softmax(-1), raw[2].softmax(-1)], {"top_k": 7}),
    ):
        for result in results:
            torch.testing.assert_close(result.cpu(), target(**filters).float().expand(2, -1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", [f"{x}_sampling_from_probs" for x in ("min_p", "top_p", "top_k_top_p")])
def test_sgl_kernels_samplers_in_both_forms(device, name):
    filters, probs, sampler = SAMPLERS[name], rows_for(name, device), getattr(sgl_kernel, name)
    uniforms = torch.rand((DRAWS,) if "min_p" in filters else (4, DRAWS), device=device)
    per_row = [torch.full((DRAWS,), value, device=device) for value in filters.values()]
    everyone = torch.arange(DRAWS, device=device)
    for ids in (sampler(probs, *per_row), sampler(probs, *per_row, everyone), sampler(probs, **filters)):
        assert follows(ids, target(**filters))
    early = [
        sampler(probs, uniforms, *filters.values()),
        sampler(probs, uniforms, *per_row, check_nan=True),
        sampler(probs, uniforms, **filters),
        sampler(probs, uniform_samples=uniforms, **filters),
    ]
    if "min_p" not in filters:
        assert all(success.all() for _, success in early)
        early = [ids for ids, _ in early]
    assert follows(early[0], target(**filters)) and all(torch.equal(ids, early[0]) for ids in early)

    pairs, (later_ids, early_ids) = (
        [x for value in filters.values() for x in (None, value)],
        everyone.int().repeat(2, 1),
    )
    success = [torch.zeros(DRAWS, dtype=torch.bool, device=device)] * ("min_p" not in filters)
    getattr(OPS, name).default(probs, later_ids, None, *pairs, True, None)
    getattr(OPS, name)(probs, uniforms, early_ids, *success, *pairs, True, 0)
    assert follows(later_ids, target(**filters, order="joint")) and follows(early_ids, target(**filters, order="joint"))
    assert all(flags.all() for flags in success)


def test_a_chain_of_a_worked_case(device):
    """The second drafted token is impossible under the target; the first and the third are certain."""
    one_hot, totals = torch.eye(6, device=device), torch.tensor([[10], [20]], dtype=torch.int32, device=device)
    draft = torch.tensor([[1, 2, 3]], dtype=torch.int32, device=device)
    tokens, accepted, emitted = flashinfer.chain_speculative_sampling(
        one_hot[draft], draft, one_hot[None, [1, 5, 3, 0]], *totals
    )
    assert (tokens.tolist(), tokens.dtype, totals.tolist()) == ([[1, 5, -1, -1]], torch.int32, [[12], [21]])
    assert (accepted.data_ptr(), emitted.data_ptr()) == (totals[0].data_ptr(), totals[1].data_ptr())


@pytest.mark.parametrize("source", [{}, {"seed": 3, "offset": 4}], ids=str)
def test_a_chain_emits_the_targets_distribution(device, source):
    drafted = noise(60, seed=1).softmax(0)
    draft = torch.multinomial(drafted, DRAWS, True).int()[:, None].to(device)
    tokens, accepted, emitted = flashinfer.chain_speculative_sampling(
        drafted.to(device).expand(DRAWS, 1, -1), draft, rows_for("probs", device)[:, None].expand(-1, 2, -1), **source
    )
    assert follows(tokens[:, 0], target()) and torch.equal(accepted, emitted)
    assert abs(emitted.float().mean() - torch.minimum(drafted, target()).sum()) < 0.04


def test_a_request_with_its_own_seed_draws_the_same_anywhere_in_the_batch(device):
    probs, seed = noise(40, 60).softmax(-1).to(device), torch.arange(40, device=device)
    forward = flashinfer.sampling.top_p_sampling_from_probs(probs, 0.9, seed=seed, offset=3 * seed)
    backward = flashinfer.sampling.top_p_sampling_from_probs(
        probs.flip(0), 0.9, seed=seed.flip(0), offset=3 * seed.flip(0)
    )
    assert torch.equal(forward, backward.flip(0)) and len(forward.unique()) > 10
