"""Attention's gradients inside torch's machinery."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import neve
from neve.ops.attention.call import Inputs, Options
from tests.support.batches import Batch
from tests.support.graphs import capture, no_host_sync
from tests.support.memory import assert_same_bits

pytestmark = pytest.mark.no_memcheck


def leaves(device, tokens=70, seed=0, **sizes):
    batch = Batch.random(device, [tokens] * 3, [tokens] * 3, seed=seed, **sizes)
    return [x.requires_grad_() for x in (*batch.dense().values(), torch.linspace(-1, 1, 8, device=device))]


def attend(q, k, v, sinks):
    return neve.attention(q, k, v, sinks=sinks, causal=True, return_lse=True, deterministic=True)


def gradients(function, operands):
    results = function(*operands)
    return torch.autograd.grad(results, operands, [x.detach() for x in results])


def test_the_reference_passes_gradcheck():
    operands = [torch.randn(shape, dtype=torch.float64) for shape in ((7, 4, 3), (9, 2, 3), (9, 2, 5), (4,))]
    starts, options = torch.tensor([[0, 4, 7], [0, 2, 9]]), {"causal": True, "window": (3, None), "softcap": 2.0}

    def ragged(q, k, v, sinks):
        return neve.ragged_attention(q, k, v, *starts, sinks=sinks, alibi_slopes=torch.arange(4.0), **options)

    assert torch.autograd.gradcheck(ragged, [x.requires_grad_() for x in operands])


def test_the_forward_results_are_those_without_a_gradient(device):
    operands = leaves(device)
    with torch.no_grad():
        expected = attend(*operands)
    assert_same_bits([x.detach() for x in attend(*operands)], expected)


def test_only_the_lse_and_only_one_operand(device):
    q, k, v, sinks = leaves(device)
    out, lse = attend(q, k, v, sinks)
    expected = torch.autograd.grad([out, lse], k, [torch.zeros_like(out), torch.ones_like(lse)])
    assert_same_bits(torch.autograd.grad(attend(q.detach(), k, v.detach(), sinks.detach())[1].sum(), k), expected)


def test_a_repeated_call_differentiates_like_the_first(device):
    """On a GPU it skips the dispatcher."""
    operands = leaves(device, tokens=41)
    first = gradients(attend, operands)
    assert_same_bits(gradients(attend, operands), first)
    results = attend(*operands)
    stacked = [torch.stack([x.detach(), torch.zeros_like(x)]) for x in results]
    batched = torch.autograd.grad(results, operands, stacked, is_grads_batched=True, retain_graph=True)
    assert_same_bits([x[0] for x in batched], first)
    assert not any(x[1].any() for x in batched)
    with pytest.raises(neve.UnsupportedError, match="cannot be differentiated again"):
        torch.autograd.grad(results[0].sum(), operands[0], create_graph=True)[0].sum().backward()
    results = attend(*operands)
    operands[1].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results[0].sum().backward()


def test_the_op_passes_opcheck(device):
    arguments = (*Inputs(*leaves(device)), *Options(causal=True, window_left=40, deterministic=True))
    torch.library.opcheck(torch.ops.neve.differentiable_attention.default, arguments)


def test_compiles_once_for_every_size(device):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for tokens in (70, 300):
        with torch.compiler.set_stance("default" if tokens == 70 else "fail_on_recompile"):
            assert_same_bits(gradients(compiled, leaves(device, tokens)), gradients(attend, leaves(device, tokens)))


def test_checkpointing(device):
    operands, expected = leaves(device), gradients(attend, leaves(device))
    assert_same_bits(gradients(functools.partial(checkpoint, attend, use_reentrant=False), operands), expected)

    def keep_attention(context, op, *arguments, **options):
        return CheckpointPolicy.MUST_SAVE if op.namespace == "neve" else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, keep_attention)
    selective = functools.partial(checkpoint, attend, use_reentrant=False, context_fn=contexts)
    assert_same_bits(gradients(selective, operands), expected)
    results = checkpoint(attend, *operands, use_reentrant=True)
    torch.autograd.backward(results, [x.detach() for x in results])
    assert_same_bits([x.grad for x in operands], expected)


@pytest.mark.gpu
def test_a_replayed_graph_sees_new_contents():
    with torch.cuda.stream(torch.cuda.Stream()):
        static = leaves("cuda")
        with no_host_sync():
            gradients(attend, static)
    graph, results = capture(lambda: gradients(attend, static))
    for old, new in zip(static, leaves("cuda", seed=1), strict=True):
        old.data.copy_(new)
    graph.replay()
    assert_same_bits(results, gradients(attend, leaves("cuda", seed=1)))


def test_what_has_no_gradient_is_refused(device):
    q, k, v, sinks = leaves(device)
    with pytest.raises(ValueError, match="out cannot be given where a gradient is required"):
        neve.attention(q, k, v, out=torch.empty_like(q))
    with pytest.raises(neve.UnsupportedError, match="mask requires a gradient"):
        neve.attention(q, k, v, mask=torch.zeros(70, 70, device=device, requires_grad=True))
    with pytest.raises(neve.UnsupportedError, match=r"for a gradient, the head dim of q is 264.*256"):
        neve.attention(*[torch.empty(1, 4, 2, 264, dtype=torch.half, device="meta", requires_grad=True)] * 3)
    (dq,) = torch.autograd.grad(attend(q, k, v, sinks)[0].sum(), q, create_graph=True)
    with pytest.raises(neve.UnsupportedError, match="cannot be differentiated again"):
        dq.sum().backward()


class Transformer(nn.Module):
    def __init__(self, attend, length, heads=4, width=32, vocabulary=32):
        super().__init__()
        size, self.attend, self.heads = heads * width, attend, heads
        self.tokens, self.positions = nn.Embedding(vocabulary, size), nn.Parameter(torch.randn(length, size))
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.Linear(size, 2 * size), nn.Linear(size, size), nn.Linear(size, size)]) for _ in range(2)
        )
        self.head = nn.Linear(size, vocabulary)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions
        for project, mix, feed in self.layers:
            qkv = project(F.rms_norm(x, x.shape[-1:])).unflatten(-1, (2 * self.heads, -1))
            x = x + mix(self.attend(*qkv.split([self.heads, self.heads // 2, self.heads // 2], 2)).flatten(2))
            x = x + feed(F.gelu(F.rms_norm(x, x.shape[-1:])))
        return self.head(x)


def losses(attend, length=160):
    """Of learning to repeat the token three places back, which only attention can see."""
    torch.manual_seed(0)
    model = Transformer(attend, length).cuda()
    optimizer, curve = torch.optim.AdamW(model.parameters(), 2e-3), []
    for ids in torch.randint(32, (200, 16, length)).cuda():
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(ids)[:, 3:].flatten(0, 1).float(), ids[:, :-3].flatten())
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        curve.append(loss.detach())
    return torch.stack(curve)


@pytest.mark.gpu
def test_a_transformer_follows_the_loss_curve_of_torchs_attention():
    def by_torch(*operands):
        q, k, v = (x.transpose(1, 2) for x in operands)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    ours, theirs = losses(functools.partial(neve.attention, causal=True)), losses(by_torch)
    print(f"losses: {theirs[0]:.3f} to {theirs[-1]:.4f} and {ours[-1]:.4f}, apart by {(ours - theirs).abs().max():.4f}")
    assert theirs[-1] < theirs[0] / 20
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0.02)
