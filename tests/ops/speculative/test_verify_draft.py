import pytest
import torch

import neve
from tests.support.memory import assert_same_bits, poisoned_allocations
from tests.support.sampling import expected_probs, follows, noise

# Three children of the root; then two of the first child, and one of the second.
TREE = [-1, 0, 0, 0, 1, 1, 2]


def test_the_tree_of_a_worked_case(device):
    parents = torch.tensor([[-1, 0, 0, 1, 3], [0, 0, 7, 2, -1]], device=device)
    with poisoned_allocations():
        positions, mask = neve.build_draft_tree(parents, torch.tensor([15, 0], device=device))
    assert positions.tolist() == [10, 11, 11, 12, 13, 0, 1, 0, 1, 0]
    seen = [row.nonzero()[:, 0].tolist() for row in mask]
    assert seen == [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 3, 4], [0], [0, 1], [2], [2, 3], [4]]


def test_a_shared_chain_is_causal(device):
    positions, mask = neve.build_draft_tree(torch.arange(-1, 69, device=device), torch.tensor([70, 99], device=device))
    assert positions.tolist() == [*range(70), *range(29, 99)]
    assert torch.equal(mask.cpu(), torch.ones(70, 70, dtype=torch.bool).tril().repeat(2, 1))


@pytest.mark.parametrize("with_root", [False, True])
@pytest.mark.parametrize("with_probs", [False, True])
def test_greedy_verification_of_a_worked_case(device, with_root, with_probs):
    wanted = torch.tensor([[5, 6, 7, 8, 9, 1, 2], [4, 1, 1, 1, 1, 1, 1], [3, 8, 0, 0, 0, 0, 0]], device=device)
    drafted = torch.tensor([[0, 3, 5, 5, 6, 6, 7], [4, 1, 2, 3, 4, 4, 4], [0, 3, 1, 2, -1, 8, 8]], device=device)
    logits, parents = torch.eye(10, device=device)[wanted], torch.tensor(TREE, device=device)
    draft_probs = torch.full((3, 6 + with_root, 10), 0.1, device=device) if with_probs else None
    with poisoned_allocations():
        tokens, counts, nodes = neve.verify_draft(
            logits, drafted if with_root else drafted[:, 1:], parents=parents, draft_probs=draft_probs, temperature=0
        )
    assert counts.tolist() == [2, 0, 2]
    assert tokens.tolist() == [[5, 7, 2, -1, -1, -1, -1], [4, *[-1] * 6], [3, 8, 0, -1, -1, -1, -1]]
    assert nodes.tolist() == [[0, 2, 6, -1, -1, -1, -1], [0, *[-1] * 6], [0, 1, 5, -1, -1, -1, -1]]


@pytest.mark.no_memcheck
@pytest.mark.parametrize("draft", ["sampled", "sampled, not told", "likeliest"])
@pytest.mark.parametrize("parents", [[-1, 0, 1], TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("filters", [{}, {"temperature": 1.3, "top_k": 5, "top_p": 0.9}], ids=["plain", "filtered"])
def test_the_first_two_tokens_follow_the_target(device, draft, parents, filters):
    """Both models go by the last token alone. The draft is sampled with the very seeds that verify it."""
    trials, width = 1_000_000 if device != "cpu" else 20_000, 6
    target = noise(width, width).to(device)
    drafter = target + noise(width, width, seed=1).to(device)
    seed, drafted = (
        torch.arange(trials, device=device),
        torch.zeros(trials, len(parents), dtype=torch.int64, device=device),
    )
    for node, parent in enumerate(parents[1:], 1):
        logits, rank = drafter[drafted[:, parent]], parents[:node].count(parent)
        if draft == "likeliest":
            drafted[:, node] = logits.topk(rank + 1).indices[:, rank]
        else:
            drafted[:, node] = neve.sample(logits, seed=seed, position=torch.full_like(seed, node - 1))
    draft_probs = drafter.softmax(-1)[drafted] if draft == "sampled" else None
    options = {"parents": torch.tensor(parents, device=device), "draft_probs": draft_probs, **filters}
    tokens, counts, _ = neve.verify_draft(target[drafted], drafted, **options, seed=seed, position=0)

    after = torch.stack([expected_probs(row, **filters) for row in target])
    plain_step = neve.sample(target[tokens[:, 0]], **filters, seed=seed, position=torch.full_like(seed, 99))
    pairs = tokens[:, 0] * width + tokens[:, 1].where(counts > 0, plain_step)
    assert follows(pairs, (after[0, :, None] * after).flatten())
    assert not follows(drafted[:, 1].where(seed % 4 == 0, tokens[:, 0]), after[0])
    if draft == "sampled" and len(parents) == 3:
        overlap = after[0].minimum(drafter[0].softmax(-1).cpu()).sum()
        assert follows((counts > 0).long(), torch.stack([1 - overlap, overlap]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("vocabulary", [17, 4099, 50257])
def test_the_kernel_takes_the_path_of_the_reference(dtype, vocabulary):
    logits, seed = (4 * noise(12, 7, vocabulary)).to(dtype), torch.arange(12)
    draft_probs = (logits + 1.5 * noise(12, 7, vocabulary, seed=1)).softmax(-1)
    drawn = draft_probs[:, TREE[1:]].flatten(0, 1).multinomial(1, generator=torch.Generator().manual_seed(0))
    given = {"draft_tokens": drawn.view(12, 6), "parents": torch.tensor(TREE), "draft_probs": draft_probs, "seed": seed}
    expected = neve.verify_draft(logits, **given, top_p=0.95, position=3)
    assert set(expected[1].tolist()) > {2}
    on_gpu = {name: x.cuda() for name, x in given.items()}
    assert_same_bits(neve.verify_draft(logits.cuda(), **on_gpu, top_p=0.95, position=3), expected)


@pytest.mark.parametrize("coin", [0, 1 - 2**-24])
def test_the_ends_of_a_coins_range(device, coin):
    target = torch.tensor([0, 0.6, 0.4, 0], device=device).expand(100, 3, 4)
    coins = torch.full((100, 2), coin, dtype=torch.float32, device=device)

    def verify(drafted, draft_probs):
        tokens = torch.tensor(drafted, device=device).expand(100, 2)
        return neve.verify_draft(target, tokens, draft_probs=draft_probs, from_probs=True, coins=coins)

    for draft_probs in (torch.full_like(target, 0.25), target):
        tokens, counts, _ = verify([0, 1], draft_probs)
        assert not counts.any() and tokens[:, 0].unique().tolist() == [1, 2]
    halves = torch.tensor([0, 0.5, 0.5, 0], device=device).expand(100, 3, 4)
    target = halves
    assert verify([2, 1], halves)[1].unique().tolist() == [2]
    tokens, counts, _ = verify([1, -1], halves)
    assert counts.unique().tolist() == [1] and tokens[:, 1].unique().tolist() == [1, 2]
    assert not verify([-1, 1], halves)[1].any()


def test_a_draft_equal_to_the_target_is_always_accepted(device):
    logits, filters = 2 * noise(50, 4, 1003).to(device), {"temperature": 0.8, "top_p": 0.9}
    drafted = neve.sample(logits.flatten(0, 1), **filters).view(50, 4)[:, :3]
    draft_probs = neve.sampling_probs(logits.flatten(0, 1), **filters).view(logits.shape)
    tokens, counts, nodes = neve.verify_draft(logits, drafted, draft_probs=draft_probs, **filters)
    assert (counts == 3).all() and torch.equal(tokens[:, :3], drafted) and nodes[7].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("with_probs", [False, True])
def test_a_node_with_no_distribution_ends_the_path_with_id_0(device, with_probs):
    logits = torch.eye(5, device=device)[[3, 0, 2]].log()[None]
    logits[0, 1, 4] = torch.nan
    draft_probs = torch.full_like(logits, torch.nan) if with_probs else None
    tokens, counts, _ = neve.verify_draft(logits, torch.tensor([[3, 0]], device=device), draft_probs=draft_probs)
    assert (tokens.tolist(), counts.tolist()) == ([[3, 0, -1]], [1])


def test_a_root_alone_is_sampled(device):
    logits, nothing = noise(3, 1, 40).to(device), torch.empty(3, 0, dtype=torch.int64, device=device)
    tokens, counts, _ = neve.verify_draft(logits, nothing, top_k=1)
    assert torch.equal(tokens, logits.argmax(-1)) and not counts.any()


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("draft_tokens", (2, 5), r"draft_tokens must have shape \[2, 2\] \(the nodes of logits; or 3"),
        ("parents", (2,), r"parents must have shape \[3\]"),
        ("top_k", (6,), r"top_k must have shape \[2\]"),
    ],
)
def test_a_wrong_shape_is_named(name, shape, message):
    given = {"draft_tokens": torch.zeros(2, 3, dtype=torch.int64), name: torch.zeros(shape, dtype=torch.int64)}
    with pytest.raises(ValueError, match=message):
        neve.verify_draft(torch.zeros(2, 3, 9), **given)
