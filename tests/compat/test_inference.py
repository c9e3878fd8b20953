"""Tensors that require gradients, given to functions that have none in the peers."""

import pytest
import torch

import neve
from neve.compat import flash_attn, flashinfer, sgl_kernel
from neve.compat.flash_attn.layers.rotary import apply_rotary_emb
from tests.support.accuracy import assert_within_bound
from tests.support.batches import Batch
from tests.support.peer_rows import angle_table, assert_rounded, normed, turned


def rows(device):
    return torch.randn(5, 64).to(device, torch.bfloat16), torch.nn.Parameter(torch.randn(64).to(device, torch.bfloat16))


@pytest.mark.parametrize("peer", [flashinfer, flashinfer.norm, sgl_kernel])
def test_a_modules_weight_is_taken_and_the_backward_pass_raises(device, peer):
    x, weight = rows(device)
    out = peer.rmsnorm(x, weight)
    assert_rounded(out.detach(), normed(x, 1e-6) * weight.detach().double())
    with pytest.raises(neve.UnsupportedError, match="rmsnorm has no gradient"):
        out.sum().backward()


def test_no_gradient_passes_through_a_tensor_that_was_overwritten(device):
    leaf, weight = rows(device)
    x = leaf.requires_grad_() * 1
    flashinfer.fused_add_rmsnorm(x, torch.zeros_like(x), weight)
    assert_rounded(x.detach(), normed(leaf.detach(), 1e-6) * weight.detach().double())
    with pytest.raises(neve.UnsupportedError, match="fused_add_rmsnorm has no gradient"):
        x.sum().backward()


def test_a_cache_is_read_by_queries_that_require_a_gradient(device):
    batch = Batch.random(device, [70] * 2, [3] * 2)
    q, k, v = batch.dense().values()
    out, lse = flash_attn.flash_attn_with_kvcache(q.requires_grad_(), k, v, causal=True, return_softmax_lse=True)
    batch.assert_matches(out.detach(), lse.detach().mT)
    with pytest.raises(neve.UnsupportedError, match="has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_flash_attns_rotation_has_a_gradient(device, interleaved, inplace):
    cos, sin = (x.to(device) for x in angle_table(6 * torch.rand(9, 16)))
    x, cotangent = torch.randn(2, 2, 5, 4, 64).to(device, torch.bfloat16)
    # The rotation is linear, so its gradient is the product with its matrix's transpose.
    basis = torch.eye(64, device=device).expand(5, 64, 64)
    exact = torch.einsum("tij,bthj->bthi", turned(basis, cos[2:7], sin[2:7], interleaved), cotangent.double())
    leaf = x.clone().requires_grad_()
    apply_rotary_emb(leaf * 1, cos, sin, interleaved, inplace, seqlen_offsets=2).backward(cotangent)
    assert_within_bound(leaf.grad, exact, exact.bfloat16())
