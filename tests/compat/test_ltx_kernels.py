import pytest
import torch

import neve
from neve.compat.ltx_kernels import blockwise, nvfp4
from neve.compat.ltx_kernels.blockwise import functional, triton_ops
from tests.support.memory import assert_same_bits
from tests.support.peer_rows import (
    E4M3,
    angle_table,
    assert_equals,
    assert_in_fp8_groups,
    assert_in_nvfp4,
    assert_rounded,
    normed,
    powers_of_two,
    random_fp4,
    scaled_values,
    small_integers,
    turned,
)


@pytest.fixture
def draw(device):
    return lambda *shape: torch.randn(shape).to(device, torch.bfloat16)


def assert_unscaled_fp8(actual, exact):
    assert actual.dtype == E4M3
    torch.testing.assert_close(actual.double(), exact, rtol=1 / 15, atol=2**-9)


def test_a_norm_with_interleaved_rope_has_no_epsilon(draw):
    x, cos, sin, weights = draw(2, 5, 256) / 1024, draw(2, 5, 256), draw(2, 5, 256), draw(256)
    y = normed(x, 0) * weights
    exact = y * cos
    exact[..., 0::2] -= y[..., 1::2] * sin[..., 0::2]
    exact[..., 1::2] += y[..., 0::2] * sin[..., 1::2]
    assert_rounded(blockwise.rms_norm_rope(x, cos, sin, weights), exact)
    assert_unscaled_fp8(functional.rms_norm_rope_cuda(x, weights, cos, sin, False), exact)


def test_a_norm_with_split_rope_has_angles_for_each_head(draw):
    x, weights = draw(2, 5, 256) / 1024, draw(256)
    cos, sin = (table.bfloat16() for table in angle_table(3 * draw(2, 5, 4, 32).float()))
    exact = turned((normed(x, 1e-6) * weights).view(2, 5, 4, 64), cos, sin).flatten(-2)
    cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
    assert_rounded(blockwise.rms_norm_split_rope(x, cos, sin, weights), exact)
    assert_unscaled_fp8(functional.rms_norm_split_rope_cuda(x, sin, cos, weights, True), exact)


def test_the_producers_of_fp8(draw):
    x, y, z, logits = draw(2, 5, 256), draw(2, 5, 256), draw(2, 1, 256), draw(2, 5, 4)
    gated = (x.double().view(2, 5, 4, 64) * 2 * logits.double().sigmoid()[..., None]).flatten(-2)
    total, residuals = x.double() + y.double() * z, x.repeat(2, 1, 1, 1)
    for (codes, scales), exact in (
        (blockwise.blockwise_quantize_triton(x), x.double()),
        (blockwise.blockwise_quantize_gelu_triton(x), x.double() * (1.702 * x.double()).sigmoid()),
        (blockwise.blockwise_quantize_adanorm_triton(x, None, y, z, E4M3, 1.0), normed(x, 1e-5) * (1 + y.double()) + z),
        (blockwise.blockwise_quantize_rms_fma_triton(residuals[0], y, z), normed(total, 0)),
        (blockwise.gated_attention_triton(x, logits), gated),
    ):
        assert (codes.shape, scales.shape, scales.stride()) == (x.shape, (10, 2), (1, 12))
        assert_in_fp8_groups(codes, scales, exact)
        assert_rounded(
            blockwise.blockwise_dequantize((codes, scales)), scaled_values(codes.view(10, -1), scales).view(x.shape)
        )
    assert_rounded(triton_ops.rms_fma_triton(residuals[1], y, z), normed(total, 0))
    assert_rounded(residuals, total.expand(2, -1, -1, -1))
    out, no_scales = blockwise.gated_attention_triton(x, logits, quantize=False)
    assert no_scales is None
    assert_rounded(out, gated)
    with pytest.raises(neve.UnsupportedError, match="hd_scale"):
        blockwise.blockwise_quantize_adanorm_triton(x, None, y, z, E4M3, 2.0)


def test_fp6_bytes(device):
    codes = torch.tensor([[0x80, 0x01, 0x7F, 0x95, 0, 0, 0, 0x9F]], dtype=torch.uint8, device=device)
    packed = blockwise.fp6_pack_tensor(codes)
    assert packed.tolist() == [[0b100000_00, 0b0001_0111, 0b11_110101, 0, 0, 0b00_111111]]
    assert_same_bits(blockwise.fp6_unpack_tensor(packed, 8), codes & 0x9F)
    with pytest.raises(ValueError, match="original_n"):
        blockwise.fp6_unpack(packed, 6)


def test_the_product(device):
    a, w, bias = (
        small_integers(5, 256, device=device),
        small_integers(128, 256, device=device),
        powers_of_two(128, device=device),
    )
    of_a, of_w = powers_of_two(2, 8, device=device).T[:5], powers_of_two(1, 2, device=device)
    for product in (blockwise.fp8_gemm_nt_sm90, blockwise.fp8_gemm_nt_sm89):
        product((a, of_a), (w, of_w), out := a.new_zeros(5, 128, dtype=torch.bfloat16), bias)
        assert_equals(out, scaled_values(a, of_a) @ scaled_values(w, of_w, 128).T + bias)


@pytest.mark.parametrize(("bits", "largest", "step"), [(8, 448, 32), (6, 0.1171875, 2**-7)])
def test_the_layers(device, draw, bits, largest, step):
    linear, kind = torch.nn.Linear(256, 384).to(device, torch.bfloat16), getattr(blockwise, f"BlockwiseFP{bits}Linear")
    codes, scales = getattr(blockwise, f"fp{bits}_blockwise_quantize_weights_torch")(linear.weight)
    weight, exact = scaled_values(codes, scales, 128), linear.weight.detach().double()
    torch.testing.assert_close(scales, (exact.view(3, 128, 2, 128).abs().amax((1, 3)) / largest).float())
    assert (weight - exact).abs().max() <= step / 2 * scales.max()

    layer = kind(256, 384, device=device)
    layer.load_state_dict(kind.from_linear(linear).state_dict())
    assert layer.weight.shape == (384, 32 * bits) and layer.bias.dtype == torch.float32
    assert_same_bits(layer.fp8weight, codes)
    x = draw(2, 5, 256)
    pair = blockwise.blockwise_quantize_triton(x)
    expected = scaled_values(pair[0].view(10, -1), pair[1]) @ weight.T + layer.bias
    for given in (x, (x, None), pair):
        torch.testing.assert_close(layer(given).double(), expected.view(2, 5, 384), rtol=2**-8, atol=4e-3)


@pytest.mark.parametrize("hi_first", [False, True])
def test_nvfp4(device, draw, hi_first):
    x, options = draw(5, 160), {"hi_first": hi_first}
    scale = nvfp4.per_tensor_decode_scale(x)
    torch.testing.assert_close(scale, x.abs().max().float() / 2688)
    codes, blocks = nvfp4.quantize_nvfp4(x, scale, **options)
    assert blocks.shape == nvfp4.scale_shape(5, 160) == (128, 12) and nvfp4.is_available()
    assert_in_nvfp4(codes, blocks, x, scale, hi_first)
    assert nvfp4.quantize_nvfp4(x[:, :150], scale)[0].shape == (5, 80)

    (a, of_a, left), (b, of_b, right) = (random_fp4(rows, 160, device, high_first=hi_first) for rows in (5, 24))
    half, quarter, bias = *torch.tensor([0.5, 0.25], device=device), small_integers(24, dtype=x.dtype, device=device)
    assert_equals(nvfp4.dequantize_nvfp4(a, half, of_a, **options), left / 2)
    assert_equals(nvfp4.scaled_mm_nvfp4(a, b, half, quarter, of_a, of_b, bias=bias), left @ right.T / 8 + bias)
    assert_equals(nvfp4.scaled_mm_nvfp4(a, b, half, quarter, of_a, of_b, alpha=half), left @ right.T / 2)
    x = 3 * small_integers(1, 5, 160, dtype=x.dtype, device=device)
    x[..., ::16] = 6
    assert_equals(nvfp4.linear_nvfp4(x, b, of_b, quarter, **options), x.double() @ right.T / 4)
