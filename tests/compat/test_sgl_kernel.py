"""sgl-kernel's routing, trees and linear attention."""

import itertools

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from neve.compat import sgl_kernel
from tests.support.graphs import no_host_sync
from tests.support.memory import Embedded

OPS = torch.ops.sgl_kernel
both_ways = pytest.mark.parametrize("source", [sgl_kernel, OPS], ids=["functions", "ops"])


def ints(device, *shape):
    return torch.full(shape, -9, dtype=torch.int32, device=device)


@both_ways
@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(("tokens", "experts", "block"), [(0, 4, 16), (1, 256, 64), (50, 8, 16), (3000, 61, 128)])
def test_aligning(device, source, is_early, tokens, experts, block):
    ids = torch.randint(0 if is_early else -1, experts, (tokens, 4))
    groups = [(expert, (ids.flatten() == expert).nonzero()[:, 0].tolist()) for expert in range(-1, experts)]
    order = [i for _, own in groups for i in own + [ids.numel()] * (-len(own) % block)]
    of_blocks = [expert for expert, own in groups for _ in range(0, len(own), block)]

    room = min(ids.numel() + (experts + (not is_early)) * (block - 1), ids.numel() * block)
    outputs, scratch = (ints(device, room), ints(device, room // block), ints(device, 1)), ints(device, experts + 2)
    rest = (scratch, scratch) if is_early else (scratch, True)
    source.moe_align_block_size(ids.int().to(device), experts + (not is_early), block, *outputs, *rest)
    assert outputs[0].tolist() == order + [ids.numel()] * (room - len(order))
    assert outputs[1].tolist() == of_blocks + [-9] * (room // block - len(of_blocks))
    assert outputs[2].tolist() == [len(order)]


def test_aligning_can_leave_out_invalid_experts(device):
    ids, outputs = torch.tensor([[-1, 1, 0]], device=device), (ints(device, 12), ints(device, 3), ints(device, 1))
    sgl_kernel.moe_align_block_size(ids, 3, 4, *outputs, ints(device, 4), True, True)
    assert [x.tolist() for x in outputs] == [[2, 3, 3, 3, 1, 3, 3, 3, 3, 3, 3, 3], [0, 1, -9], [8]]


def test_a_weak_tensor_shares_memory_that_it_does_not_own(device):
    owner = torch.arange(12.0, device=device).view(3, 4)
    weak, storage = sgl_kernel.weak_ref_tensor(owner[1:, ::2]), StorageWeakRef(owner.untyped_storage())
    owner += 1
    assert weak.tolist() == [[5, 7], [9, 11]]
    del owner
    assert storage.expired() and sgl_kernel.weak_ref_tensor(3) == 3


def test_the_largest_values_come_with_their_places():
    values = torch.tensor([[1.0, 5.0, 3.0]])
    assert [[x.tolist() for x in sgl_kernel.fast_topk(values, k, -1)] for k in (1, 2)] == [
        [[[5]], [[1]]],
        [[[5, 3]], [[1, 2]]],
    ]


def test_aligning_stays_within_its_buffers(device):
    ids, outputs = torch.tensor([[-1, 0, 1]], device=device), [Embedded(ints(device, 1, n)) for n in (17, 2, 1)]
    with pytest.raises(ValueError, match="order has 16 entries, but these ids may need 17"):
        sgl_kernel.moe_align_block_size(ids, 3, 8, ints(device, 16), ints(device, 2), ints(device, 1), ids)
    sgl_kernel.moe_align_block_size(ids, 3, 8, *(x.view[0] for x in outputs), cumsum_buffer=ids)
    assert [x.view[0].tolist() for x in outputs[1:]] == [[-1, 0], [16]]
    for output in outputs:
        output.assert_guards_intact()


@both_ways
def test_choosing_experts(device, source):
    logits, bias = 3 * torch.randn(5, 16, device=device), torch.randn(16, device=device)
    weights, ids, places = torch.empty(5, 3, device=device), ints(device, 5, 3), ints(device, 5, 3)

    def check(scores, renormalize, keys=None):
        best = (scores if keys is None else keys).topk(3).indices
        chosen = scores.gather(1, best)
        assert torch.equal(ids.long(), best)
        torch.testing.assert_close(weights, chosen / chosen.sum(-1, keepdim=True) if renormalize else chosen)

    source.topk_softmax(weights, ids, places, logits)
    check(logits.softmax(-1), False)
    assert places.tolist() == [[j * 5 + t for j in range(3)] for t in range(5)]
    source.topk_softmax(weights, ids, logits, True)
    check(logits.softmax(-1), True)
    source.topk_softmax(weights, ids, logits, False, 9.0)
    check((9 * (logits / 9).tanh()).softmax(-1), False)
    source.topk_sigmoid(weights, ids, logits, True, bias)
    check(logits.sigmoid(), True, logits.sigmoid() + bias)

    keys = (logits.sigmoid() + bias).view(5, 4, 4)
    dropped = keys.topk(2).values.sum(-1).topk(2, largest=False).indices
    weights, ids = source.moe_fused_gate(logits, bias, 4, 2, 3, 0, 2.5, True)
    weights = weights / 2.5
    check(logits.sigmoid(), True, keys.scatter(1, dropped[..., None].expand(-1, -1, 4), -9).flatten(1))
    for on_output, routed, shared in ((True, 2.5, 1.0), (False, 1.0, 0.4)):
        fused_weights, fused_ids = source.moe_fused_gate(logits, bias, 4, 2, 5, 2, 2.5, on_output)
        assert torch.equal(fused_ids[:, :3], ids) and fused_ids[:, 3:].tolist() == [[16, 17]] * 5
        torch.testing.assert_close(fused_weights, torch.cat([weights * routed, weights.new_full((5, 2), shared)], 1))
    with pytest.raises(ValueError, match="routed_scaling_factor, which must not be 0"):
        source.moe_fused_gate(logits, bias, 4, 2, 3, 1)


@pytest.mark.gpu
def test_routing_does_not_wait():
    logits, weights, ids = torch.randn(5, 16, device="cuda"), torch.empty(5, 3, device="cuda"), ints("cuda", 5, 3)
    outputs = ints("cuda", 300), ints("cuda", 19), ints("cuda", 1)
    with no_host_sync():
        sgl_kernel.topk_softmax(weights, ids, logits, renormalize=True)
        sgl_kernel.moe_align_block_size(ids, 17, 16, *outputs, outputs[1], True)
    assert outputs[2] == 16 * len(ids.unique())


@both_ways
def test_summing_experts(device, source):
    x = torch.randint(-9, 9, (5, 3, 64), device=device).bfloat16()
    source.moe_sum(x, out := torch.empty_like(x[:, 0]))
    assert torch.equal(out, x[:, 0] + x[:, 1] + x[:, 2])
    source.moe_sum_reduce(x, out, 0.5)
    assert torch.equal(out, (x[:, 0] + x[:, 1] + x[:, 2]) / 2)


@both_ways
def test_lightning_attention(device, source):
    (q, k), v = torch.randn(2, 3, 4, 1, 96, device=device), torch.randn(3, 4, 1, 32, device=device)
    past, slope = torch.randn(3, 4, 96, 32, device=device), torch.rand(4, 1, 1, device=device)
    out, new, unchanged = torch.empty_like(v), torch.empty_like(past), past.clone()
    source.lightning_attention_decode(q, k, v, past, slope, out, new)
    state = (-slope.double()).exp() * past + k.double().mT @ v.double()
    torch.testing.assert_close((new, out), (state.float(), (q.double() @ state).float()), rtol=1e-4, atol=1e-4)
    assert torch.equal(past, unchanged)


@pytest.mark.parametrize(("name", "base"), [("merge_state", 2.0), ("merge_state_v2", torch.e)])
def test_merging(device, name, base):
    v, s = torch.randn(2, 5, 4, 64, device=device), torch.randn(2, 5, 4, device=device)
    weights = base**s
    expected = (
        (weights[..., None] * v).sum(0) / weights.sum(0)[..., None],
        weights.sum(0).log() / torch.tensor(base).log(),
    )
    torch.testing.assert_close(getattr(sgl_kernel, name)(v[0], s[0], v[1], s[1]), expected)
    getattr(OPS, name)(v[0], s[0], v[1], s[1], v[0], s[0])
    torch.testing.assert_close((v[0], s[0]), expected)


def worked_tree(source, device, *mode):
    """The root has children 1 and 2; node 1 has 3 and 4; node 4 has 5. Three tokens come before it."""
    given = (torch.tensor(x, device=device) for x in ([[-1, 0, 1, 3, 2]], [[0, 1, 2, 3, 7]], [3]))
    mask, (positions, *tree) = (
        torch.ones(6 * (6 if any(mode) else 9), dtype=torch.bool, device=device),
        ints(device, 4, 1, 6).long(),
    )
    source.build_tree_kernel_efficient(*given, mask, positions[0], *tree, 2, 3, 6, *mode)
    return mask, positions, tree


@both_ways
@pytest.mark.parametrize(("mode", "prefix"), [((), "111"), ((0,), "111"), ((1,), "")])
def test_building_a_tree(device, source, mode, prefix):
    mask, positions, tree = worked_tree(source, device, *mode)
    assert positions.tolist() == [[3, 4, 4, 5, 5, 6]]
    assert [x[0].tolist() for x in tree] == [[0, 1, 2, 3, 4, 5], [1, 3, -1, -1, 5, -1], [-1, 2, -1, 4, -1, -1]]
    rows = ("100000", "110000", "101000", "110100", "110010", "110011")
    assert "".join("01"[bit] for bit in mask.tolist()) == "".join(prefix + row for row in rows)


@both_ways
def test_verifying_a_tree(device, source):
    tree, candidates = worked_tree(source, device)[2], torch.arange(6, device=device)[None]
    targets = torch.tensor([[1, 4, 0, 0, 7, 0]], device=device)
    probs, coins = torch.eye(9, device=device)[targets], torch.full((1, 6), 0.5, device=device)
    probs[0, 4, 7:] = 0.5

    def verified(name, *rest):
        outputs = ints(device, 7), ints(device, 1, 4), ints(device, 1)
        getattr(source, name)(*outputs, candidates, *tree, *rest)
        return list(itertools.chain(*(x.flatten().tolist() for x in outputs)))

    def expected(last):
        return [1, 4, -9, -9, last, -9, -9, *(0, 1, 4, -9), 2]

    assert verified("verify_tree_greedy", targets) == expected(7)
    for final, last in (((), 7), ((coins[0, :1] + 0.25,), 8)):
        rest = coins - 0.25, *final, probs, torch.zeros_like(probs), 1.0, 1.0, True
        assert verified("tree_speculative_sampling_target_only", *rest) == expected(last)


def test_an_lse_of_plus_infinity_marks_an_empty_part(device):
    out, lse = torch.randn(3, 4, 64, device=device), torch.randn(3, 4, device=device)
    merged = sgl_kernel.merge_state_v2(torch.full_like(out, torch.nan), torch.full_like(lse, torch.inf), out, lse)
    torch.testing.assert_close(merged, (out, lse))
