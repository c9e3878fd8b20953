"""The norms, activations and rotations of FlashInfer and sgl-kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

import neve
from neve.compat import flashinfer, sgl_kernel
from tests.support.batches import offsets
from tests.support.memory import assert_same_bits
from tests.support.peer_rows import angle_table, assert_rounded, normed, turned

OPS = torch.ops.sgl_kernel
both_peers = pytest.mark.parametrize("peer", [flashinfer, sgl_kernel], ids=["flashinfer", "sgl_kernel"])


def draw(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


@both_peers
@pytest.mark.parametrize(("prefix", "offset"), [("", 0), ("gemma_", 1)])
def test_norms(device, peer, prefix, offset):
    fused, weight = draw(device, 5, 12, 128), draw(device, 128)
    x, others = fused[:, :8], fused[:, 8:].clone()
    exact = normed(x, 0.1) * (weight.double() + offset)
    assert_rounded(getattr(peer, f"{prefix}rmsnorm")(x, weight, 0.1), exact)
    getattr(OPS, f"{prefix}rmsnorm").default(out := torch.empty_like(x), x, weight, 0.1, True)
    assert_rounded(out, exact)
    assert getattr(peer, f"{prefix}rmsnorm")(x, weight, eps=0.1, out=x) is x
    assert_rounded(x, exact)
    assert_same_bits(fused[:, 8:], others)

    for add_norm in (getattr(peer, f"{prefix}fused_add_rmsnorm"), getattr(OPS, f"{prefix}fused_add_rmsnorm")):
        x, residual = draw(device, 2, 7, 128)
        total = x.double() + residual.double()
        assert add_norm(x, residual, weight, 0.1) is None
        assert_same_bits(residual, total.bfloat16())
        assert_rounded(x, normed(total, 0.1) * (weight.double() + offset))


@both_peers
@pytest.mark.parametrize(
    ("name", "function"), [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))]
)
def test_gated_activations(device, peer, name, function):
    x = 3 * torch.randn(2, 3, 400, device=device)
    exact = (function(x[..., :200].double()) * x[..., 200:]).float()
    getattr(OPS, f"{name}_and_mul")(out := torch.empty_like(exact), x)
    torch.testing.assert_close([getattr(peer, f"{name}_and_mul")(x), out], [exact] * 2, rtol=1e-4, atol=1e-4)


def rope_inputs(device):
    """Half of each head is rotated."""
    cos, sin = (x.to(device) for x in angle_table(6 * torch.rand(50, 16)))
    return torch.randint(50, (7,), device=device), draw(device, 7, 8, 64), torch.cat([cos, sin], -1), (cos, sin)


@both_peers
@pytest.mark.parametrize("is_neox", [False, True])
def test_rope_with_a_table(device, peer, is_neox):
    at, fused, table, (cos, sin) = rope_inputs(device)
    exact, v = turned(fused[:, :6], cos[at], sin[at], not is_neox), fused[:, 6:].clone()
    q, k, _ = fused.flatten(1).split([256, 128, 128], -1)
    copies = flashinfer.apply_rope_with_cos_sin_cache(at, q, k, 64, table, is_neox)
    raw = torch.empty_like(fused[:, :6])
    OPS.apply_rope_pos_ids_cos_sin_cache(fused[:, :4], fused[:, 4:6], raw[:, :4], raw[:, 4:], table, at, not is_neox, 0)
    batched = fused[None, :, :6].clone()
    OPS.rotary_embedding(at[None], batched[:, :, :4].flatten(2), batched[:, :, 4:], 64, table, is_neox)
    peer.apply_rope_with_cos_sin_cache_inplace(at, q, k, 64, table, is_neox)
    for result in (torch.cat(copies, 1).view(7, 6, 64), raw, batched[0], fused[:, :6]):
        assert_rounded(result, exact)
    assert_same_bits(fused[:, 6:], v)
    with pytest.raises(ValueError, match="query must hold tokens of whole heads of 48"):
        peer.apply_rope_with_cos_sin_cache_inplace(at, q, k, 48, table)


@pytest.mark.parametrize("fused_with_rope", [False, True])
def test_writing_the_cache(device, fused_with_rope):
    at, fused, table, (cos, sin) = rope_inputs(device)
    exact, slots = turned(fused[:, :6], cos[at], sin[at]), torch.tensor([9, 0, 4, 2, 11, 7, -1], device=device)
    (q, k, v), pool = fused.flatten(1).split([256, 128, 128], -1), torch.zeros(2, 12, 128).to(fused)
    store = sgl_kernel.FusedSetKVBufferArg(v, *pool, None, None, slots) if fused_with_rope else None
    sgl_kernel.apply_rope_with_cos_sin_cache_inplace(at, q, k, 64, table, fused_set_kv_buffer_arg=store)
    if not fused_with_rope:
        sgl_kernel.set_kv_buffer_kernel(*pool, slots, k, v)
    assert_rounded(fused[:, :6], exact)
    assert_same_bits(pool[:, slots[:6]], torch.stack([k[:6], v[:6]]))
    assert pool.any(-1).sum() == 12


def llama31(frequency):
    wavelength = 2 * math.pi / frequency
    if wavelength < 8192 / 4:
        return frequency
    smooth = max(0, (8192 / wavelength - 1) / 3)
    return (1 - smooth) * frequency / 8 + smooth * frequency


@pytest.mark.parametrize(
    ("name", "options", "frequencies"),
    [
        ("apply_rope", {"rotary_dim": 32, "rope_scale": 4}, [1e4 ** (-i / 16) / 4 for i in range(16)]),
        ("apply_llama31_rope", {"interleave": True}, [llama31(5e5 ** (-i / 32)) for i in range(32)]),
    ],
)
def test_rope_from_frequencies(device, name, options, frequencies):
    x, at = draw(device, 5, 6, 64), torch.tensor([100_000, 100_001, 3, 4, 5], device=device)
    angles = at[:, None] * torch.tensor(frequencies, dtype=torch.float64, device=device)
    exact = turned(x, angles.cos(), angles.sin(), options.get("interleave", False))
    for suffix, where in (("_pos_ids", [at]), ("", [offsets([2, 0, 3], device), at[[0, 0, 2]]])):
        assert_rounded(torch.cat(getattr(flashinfer, name + suffix)(x[:, :4], x[:, 4:], *where, **options), 1), exact)
        own = x.clone()
        assert getattr(flashinfer, f"{name}{suffix}_inplace")(own[:, :4], own[:, 4:], *where, **options) is None
        assert_rounded(own, exact)


@pytest.mark.gpu
def test_a_raw_op_refuses_another_stream():
    x, out, side = torch.ones(1, 16, device="cuda"), torch.zeros(1, 8, device="cuda"), torch.cuda.Stream()
    with pytest.raises(neve.UnsupportedError, match="current stream"):
        OPS.silu_and_mul(out, x, side.cuda_stream)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        OPS.silu_and_mul(out, x, side.cuda_stream)
        torch.testing.assert_close(out, F.silu(x[:, :8]))


def test_compiled_code_takes_the_functions_and_the_raw_ops(device):
    def layer(x, residual, weight):
        OPS.fused_add_rmsnorm(x, residual, weight, 1e-6)
        return flashinfer.silu_and_mul(x)

    (x, residual), weight = torch.randn(2, 3, 64, device=device), torch.randn(64, device=device)
    gate, up = (normed(x + residual, 1e-6) * weight).chunk(2, -1)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, residual, weight), (F.silu(gate) * up).float(), rtol=1e-4, atol=1e-4)
