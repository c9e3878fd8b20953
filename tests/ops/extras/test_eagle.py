import pytest
import torch

from neve.ops.extras.eagle_tree import build_tree_
from neve.ops.extras.eagle_verify import sample_target_only_, verify_greedy_
from tests.support.memory import assert_same_bits
from tests.support.sampling import follows, noise

# The root has children 1 and 2; node 1 has 3 and 4; node 4 has 5.
FIRST_CHILD, NEXT_SIBLING = [1, 3, -1, -1, 5, -1], [-1, 2, -1, 4, -1, -1]


def tree_of(requests, device):
    links = (torch.tensor(x, device=device).expand(requests, 6) for x in (FIRST_CHILD, NEXT_SIBLING))
    return torch.arange(requests * 6, device=device).view(-1, 6), *links


def buffers(requests, device, longest_path=4):
    """`predicts`, `path` and `num_accepted`."""
    shapes = (requests * 6,), (requests, longest_path), (requests,)
    return [torch.full(shape, -9, dtype=torch.int32, device=device) for shape in shapes]


def build(parent_list, selected, seq_lens, bits, top_k):
    (requests, drafted), device = selected.shape, selected.device
    mask = torch.ones(bits, dtype=torch.bool, device=device)
    positions, *tree = torch.full((4, requests, drafted + 1), -9, device=device)
    build_tree_(parent_list, selected, seq_lens, mask, positions.view(-1), tuple(tree), top_k)
    return mask, positions, *tree


def test_the_tree_of_a_worked_case(device):
    # Groups of two candidates: the root's, then those of the four that parent_list names.
    parent_list = torch.tensor([[-1, 0, 1, 3, 2], [-1, 1, 0, 2, 5]], device=device)
    selected = torch.tensor([[0, 1, 2, 3, 7], [0, 1, 2, 6, 7]], device=device)
    seq_lens = torch.tensor([3, 1], dtype=torch.int32, device=device)
    mask, positions, flat_ids, first_child, next_sibling = build(parent_list, selected, seq_lens, 6 * (9 + 7), 2)
    assert positions.tolist() == [[3, 4, 4, 5, 5, 6], [1, 2, 2, 3, 4, 4]]
    assert flat_ids.flatten().tolist() == list(range(12))
    assert first_child.tolist() == [FIRST_CHILD, [1, -1, 3, 4, -1, -1]]
    assert next_sibling.tolist() == [NEXT_SIBLING, [-1, 2, -1, -1, 5, -1]]
    rows = ["".join("01"[bit] for bit in row.tolist()) for row in mask.split([9] * 6 + [7] * 6)]
    assert rows[:6] == ["111" + row for row in ("100000", "110000", "101000", "110100", "110010", "110011")]
    assert rows[6:] == ["1" + row for row in ("100000", "110000", "101000", "101100", "101110", "101101")]


@pytest.mark.gpu
@pytest.mark.parametrize(("requests", "nodes"), [(1, 1), (140, 9), (2, 150)])
def test_a_wild_tree_is_built_as_on_the_cpu(requests, nodes):
    given = (
        torch.randint(-2, 30, (requests, 9)),
        torch.randint(-2, 40, (requests, nodes - 1)),
        torch.arange(requests) - 1,
    )
    too_few_bits = requests * nodes * nodes
    assert_same_bits(build(*(x.cuda() for x in given), too_few_bits, 4), build(*given, too_few_bits, 4))


@pytest.mark.parametrize(("longest_path", "count"), [(4, 3), (3, 2)])
def test_greedy_verification_of_a_worked_case(device, longest_path, count):
    candidates = torch.tensor([[0, 1, 2, 3, 4, 5], [7, 8, 9, 10, 11, 12]], device=device)
    target_tokens = torch.tensor([[1, 4, 0, 0, 5, 18], [9, 10, 33, 0, 0, 0]], device=device)
    predicts, path, num_accepted = buffers(2, device, longest_path)
    verify_greedy_(candidates, tree_of(2, device), target_tokens, predicts, path, num_accepted)
    assert num_accepted.tolist() == [count, 1]
    assert path.tolist() == [[0, 1, 4, 5][:longest_path], [6, 8, -9, -9][:longest_path]]
    assert predicts.tolist() == [1, 4, -9, -9, 5, 18 if count == 3 else -9, 9, -9, 33, -9, -9, -9]


def sample(candidates, target_probs, coins, tree=None, **options):
    predicts, path, num_accepted = buffers(len(coins), coins.device)
    rejected, tree = torch.zeros_like(target_probs), tree or tree_of(len(coins), coins.device)
    sample_target_only_(candidates, tree, target_probs, coins, predicts, path, rejected, num_accepted, **options)
    return predicts.view(-1, 6), path, num_accepted, rejected


@pytest.mark.parametrize(
    ("coin", "options", "token"),
    [
        (0.0, {}, 1),
        (0.59, {}, 1),
        (0.61, {}, 2),
        (1 - 2**-24, {}, 2),
        (0.9, {"single_threshold": 0.5}, 1),
        (0.9, {"sum_threshold": 0.5}, 1),
    ],
)
def test_target_only_sampling_of_a_worked_case(device, coin, options, token):
    target_probs = torch.tensor([0, 0.6, 0.4, 0], device=device).repeat(1, 6, 1)
    candidates, coins = torch.tensor([[0, 0, 1, 0, 0, 0]], device=device), torch.full((1, 6), coin, device=device)
    predicts, _, num_accepted, rejected = sample(candidates, target_probs, coins, **options)
    assert (predicts[0, 0], num_accepted) == (token, token == 1)
    assert rejected.nonzero().tolist() == [[0, 0, 1]] * (token == 2)


@pytest.mark.no_memcheck
@pytest.mark.parametrize("with_last_coins", [False, True])
def test_target_only_sampling_follows_the_target(device, with_last_coins):
    trials, probs = 1_000_000 if device != "cpu" else 3000, noise(6, 20).softmax(-1)
    candidates = torch.tensor([0, *probs[0].topk(2).indices, 3, 4, 5], device=device).expand(trials, 6)
    options = {"last_coins": torch.rand(trials, device=device)} if with_last_coins else {}
    coins = torch.rand(trials, 6, device=device)
    predicts, path, _, _ = sample(candidates, probs.to(device).repeat(trials, 1, 1), coins, **options)
    assert follows(predicts[:, 0], probs[0]) and follows(predicts[path[:, 1] % 6 == 1, 1], probs[1])


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [5, 4099])
def test_a_wild_tree_is_walked_as_on_the_cpu(vocabulary):
    logits = torch.randn(100, 6, vocabulary)
    logits[..., :5] += 6
    given = torch.randint(-1, 6, (100, 6)), logits.softmax(-1), torch.rand(100, 6)
    flat_ids = torch.arange(600).view(100, 6).where(torch.rand(100, 6) < 0.9, 10**6)
    tree = flat_ids, torch.randint(-2, 8, (100, 6)), torch.randint(-2, 8, (100, 6))
    assert_same_bits(sample(*(x.cuda() for x in given), tuple(x.cuda() for x in tree)), sample(*given, tree))


def test_a_wrong_shape_is_named():
    candidates = torch.zeros(2, 6, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"coins must have shape \[2, 6\]"):
        sample(candidates, torch.zeros(2, 6, 9), torch.zeros(2, 5))
    with pytest.raises(ValueError, match="top_k must be at least 1"):
        build(candidates, candidates, torch.tensor([1, 1]), 99, 0)
