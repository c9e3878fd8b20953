"""The choice of experts, and its sorting."""

import pytest
import torch

import neve
from tests.support.memory import poisoned_allocations

pytestmark = pytest.mark.curated


def route(device, logits, top_k, bias=None, **options):
    with poisoned_allocations():
        weights, ids = neve.moe_route(
            logits.to(device), top_k, bias=None if bias is None else bias.to(device), **options
        )
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    return weights.cpu(), ids.cpu()


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 2), (60, 4), (128, 8), (129, 32), (384, 8), (1024, 10)])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_the_best_scores_are_chosen(device, experts, top_k, score, renormalize):
    logits = 3 * torch.randn(67, experts)
    weights, ids = route(device, logits, top_k, score=score, renormalize=renormalize, scale=2.5)
    best = (logits.double().softmax(-1) if score == "softmax" else logits.double().sigmoid()).topk(top_k)
    assert torch.equal(ids.long(), best.indices)
    expected = 2.5 * (best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    torch.testing.assert_close(weights.double(), expected, rtol=3e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_ties_go_to_the_lower_index(device, dtype):
    logits = torch.zeros(2, 200, dtype=dtype)
    logits[0, 0], logits[1, [199, 37, 70]] = -0.0, 1
    assert route(device, logits, 4)[1].tolist() == [[0, 1, 2, 3], [37, 70, 199, 0]]


def test_scores_that_saturate_keep_the_order_of_their_logits(device):
    assert route(device, torch.tensor([[30.0, 50, 40, -200]]), 4, score="sigmoid")[1].tolist() == [[1, 2, 0, 3]]


def test_any_row_gets_different_experts(device):
    logits = torch.tensor([[torch.nan] * 8, [-torch.inf] * 8, [torch.nan, 1, 2, torch.nan, -torch.inf, 0, 0, 0]])
    assert route(device, logits, 3)[1].tolist() == [[0, 1, 2], [0, 1, 2], [2, 1, 5]]
    for row in route(device, logits, 4, torch.zeros(8), groups=4, top_groups=2)[1].tolist():
        assert len(set(row)) == 4 and set(row) <= set(range(8))


def test_the_bias_steers_the_choice_and_not_the_weights(device):
    weights, ids = route(
        device, torch.zeros(1, 4), 2, torch.tensor([0, 0.1, 0, 0.2]), score="sigmoid", renormalize=False
    )
    assert (ids.tolist(), weights.tolist()) == ([[3, 1]], [[0.5, 0.5]])


def test_a_group_counts_by_its_best_expert_or_with_a_bias_by_two(device):
    logits, options = torch.tensor([[3.0, -9, -9, 2, 2, -9]]), {"score": "sigmoid", "groups": 2, "top_groups": 1}
    assert route(device, logits, 2, **options)[1].tolist() == [[0, 1]]
    assert route(device, logits, 2, torch.zeros(6), **options)[1].tolist() == [[3, 4]]


@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(256, 8, 4), (160, 8, 3), (1024, 32, 2), (24, 24, 9)])
def test_groups_as_in_deepseek(device, experts, groups, top_groups):
    logits, bias = torch.randn(50, experts), torch.randn(experts) / 8
    weights, ids = route(device, logits, 8, bias, score="sigmoid", groups=groups, top_groups=top_groups)
    scores = logits.double().sigmoid()
    members = (scores + bias).view(50, groups, -1)
    of_groups = members.sort(descending=True).values[..., :2].sum(-1)
    members[of_groups < of_groups.topk(top_groups).values[:, -1:]] = -torch.inf
    assert torch.equal(ids.long(), members.flatten(1).topk(8).indices)
    chosen = scores.gather(1, ids.long())
    torch.testing.assert_close(weights.double(), chosen / chosen.sum(-1, keepdim=True), rtol=3e-6, atol=0)


def test_given_choices_and_shared_experts(device):
    logits, chosen = torch.tensor([[0.0, 9, 0, 0]] * 2), torch.tensor([[3, 0], [4, 2]], device=device)
    weights, ids = route(device, logits, 2, score="sigmoid", scale=3, chosen=chosen, shared=2)
    assert (ids.tolist(), weights.tolist()) == ([[3, 0, 4, 5], [-1, 2, 4, 5]], [[1.5, 1.5, 1, 1], [0, 3, 1, 1]])


def test_what_routing_refuses():
    logits = torch.zeros(2, 12, device="meta")
    for error, message, arguments, options in (
        (ValueError, "top_k must be at least 1", (logits, 0), {}),
        (TypeError, "top_k must be an integer", (logits, 2.0), {}),
        (ValueError, "top_k is 5, but logits leaves only 4", (logits, 5), {"groups": 3}),
        (ValueError, "groups must divide the 12 experts", (logits, 1), {"groups": 5}),
        (ValueError, "score must be one of", (logits, 1), {"score": "relu"}),
        (neve.UnsupportedError, "experts in logits is 1025", (logits.new_empty(2, 1025), 1), {}),
        (neve.UnsupportedError, "top_k is 33", (logits.new_empty(2, 64), 33), {}),
        (neve.UnsupportedError, "top_k plus shared is 33", (logits, 12), {"shared": 21}),
        (ValueError, "shared must be at least 0", (logits, 1), {"shared": -1}),
        (ValueError, r"shared_gate must have shape \[2, 0\]", (logits, 1), {"shared_gate": logits[:, :1]}),
    ):
        with pytest.raises(error, match=message):
            neve.moe_route(*arguments, **options)


def test_a_worked_sort(device):
    ids = torch.tensor([[2, -1], [0, 2], [4, 2]], device=device)
    order, offsets = neve.moe_sort(ids, 4, align=2)
    assert (order.tolist(), offsets.tolist()) == ([2, 6, 0, 3, 5, 6, 6, 6, 6, 6], [0, 2, 2, 6, 6])
    order, offsets = neve.moe_sort(ids, 2, expert_map=torch.tensor([-1, -1, 1, -1, 0], device=device))
    assert (order.tolist(), offsets.tolist()) == ([4, 0, 3, 5, 6, 6], [0, 1, 4])


@pytest.mark.parametrize(
    ("shape", "experts", "align"),
    [((0, 8), 5, 16), ((1025,), 1, 1), ((4096, 8), 128, 1), ((700, 6), 1024, 64), ((70001, 2), 3, 128)],
    ids=str,
)
def test_the_sort_is_stable(device, shape, experts, align):
    ids = torch.randint(-1, experts + 1, shape, dtype=torch.int32)
    with poisoned_allocations():
        order, offsets = (result.cpu() for result in neve.moe_sort(ids.to(device), experts, align=align))
    ranked, slots = ids.flatten().sort(stable=True)
    here = (ranked >= 0) & (ranked < experts)
    counts = torch.bincount(ranked[here], minlength=experts)
    assert offsets.tolist() == [0, *((counts + align - 1) // align * align).cumsum(0).tolist()]
    expected = torch.full([ids.numel() + experts * (align - 1)], ids.numel())
    expected[(offsets[:-1] - counts.cumsum(0) + counts)[ranked[here]] + torch.arange(int(here.sum()))] = slots[here]
    assert torch.equal(order.long(), expected)
