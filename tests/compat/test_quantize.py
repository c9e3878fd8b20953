"""The quantisers and bit packers of sgl-kernel and FlashInfer."""

import numpy as np
import pytest
import torch

from neve.compat import flashinfer, sgl_kernel
from tests.support.batches import offsets
from tests.support.memory import assert_same_bits, poisoned
from tests.support.peer_rows import E4M3, assert_in_fp8_groups, assert_in_nvfp4, random_fp4, scaled_values

OPS = torch.ops.sgl_kernel
both_ways = pytest.mark.parametrize("source", [sgl_kernel, OPS], ids=["functions", "ops"])


@pytest.fixture
def x(device):
    return (torch.randn(6, 640) * torch.logspace(-2, 2, 6)[:, None]).to(device, torch.bfloat16)


@both_ways
@pytest.mark.parametrize("column_major", [False, True])
def test_fp8_groups(x, source, column_major):
    codes, scales = poisoned(x.shape, E4M3, x.device), poisoned((10, 8), torch.float32, x.device).T[:6]
    scales = scales if column_major else scales.contiguous()
    source.sgl_per_token_group_quant_fp8(x, codes, scales, 64, 1e-10, -448.0, 448.0)
    assert_in_fp8_groups(codes, scales, x.double(), 64)


@both_ways
@pytest.mark.parametrize(
    ("name", "dtype", "limits"),
    [
        ("int8", torch.int8, (1e-10, -128.0, 127.0)),
        ("fp8", E4M3, (0.5, -448.0, 448.0)),
        ("8bit", E4M3, (0.0, -9.0, 240.0)),
    ],
)
def test_int8_is_cut_toward_zero_and_other_limits_hold(x, source, name, dtype, limits):
    (eps, low, high), codes, scales = limits, x.new_empty(x.shape, dtype=dtype), x.new_empty(6, 5, dtype=torch.float32)
    getattr(source, f"sgl_per_token_group_quant_{name}")(x, codes, scales, 128, *limits)
    groups = x.float().cpu().numpy().reshape(6, 5, 128)
    expected = np.maximum(np.abs(groups).max(-1), np.float32(eps)) / np.float32(high)
    units = np.clip(groups / expected[..., None], low, high).reshape(6, 640)
    assert_same_bits(scales, torch.from_numpy(expected))
    assert_same_bits(codes, torch.from_numpy(np.trunc(units) if name == "int8" else units).to(dtype))


def test_scales_as_packed_exponents(x):
    codes, words = x.new_empty(x.shape, dtype=E4M3), x.new_empty(2, 8, dtype=torch.int32).T[:6]
    sgl_kernel.sgl_per_token_group_quant_8bit(x, codes, words, 128, 1e-10, -448, 448, scale_ue8m0=True)
    x, words = x.cpu(), words.cpu()  # CUDA would multiply by an inexact 1 / 448.
    exponents = (x.double().view(6, 5, 128).abs().amax(-1) / 448).log2().ceil()
    assert torch.equal(words.contiguous().view(torch.uint8)[:, :5].double(), exponents + 127)
    assert_same_bits(codes, (x.float().view(6, 5, 128) / exponents.exp2().float()[..., None]).view(6, 640).to(E4M3))


def test_an_activation_before_the_groups(x):
    codes, scales = x.new_empty(6, 320, dtype=E4M3), x.new_empty(6, 5, dtype=torch.float32)
    sgl_kernel.sgl_per_token_group_quant_8bit(x, codes, scales, 64, 1e-10, -448, 448, fuse_silu_and_mul=True)
    exact = torch.nn.functional.silu(x[:, :320].double()) * x[:, 320:]
    assert ((scaled_values(codes, scales, 1, 64) - exact).abs() <= exact.abs() / 14 + scales.amax(-1, True) / 500).all()


@both_ways
def test_a_scale_for_each_row_or_for_all(x, source):
    codes, scales = x.new_empty(x.shape, dtype=E4M3), x.new_empty(6, dtype=torch.float32)
    source.sgl_per_token_quant_fp8(x, codes, scales)
    assert_in_fp8_groups(codes, scales, x.double(), 640)
    source.sgl_per_tensor_quant_fp8(x, codes, scale := scales.new_zeros(1), False)
    assert_in_fp8_groups(codes, scale, x.double().view(1, -1), x.numel())
    for given, is_static in ((4.0, False), (0.125, True)):
        source.sgl_per_tensor_quant_fp8(x, codes, scale.fill_(given), is_static)
        assert scale == given
        assert_same_bits(codes, (x.float() / given).clamp(-448, 448).to(E4M3))
    source.sgl_per_tensor_quant_fp8(x * 0, codes, scale.zero_(), False)
    assert scale > 0 and (codes.float() == 0).all()


def test_nvfp4(device):
    x = torch.randn(130, 80, device=device).half()
    encode_scale = 448 * 6 / x.abs().max().float()
    codes, scales = sgl_kernel.scaled_fp4_quant(x, encode_scale)
    assert (scales.shape, scales.dtype) == ((256, 8), E4M3)
    assert_in_nvfp4(codes, scales, x, 1 / encode_scale)
    OPS.scaled_fp4_quant(codes.zero_(), x, words := x.new_empty(256, 2, dtype=torch.int32), encode_scale)
    assert_in_nvfp4(codes, words, x, 1 / encode_scale)
    assert_in_nvfp4(*flashinfer.fp4_quantize(x, 1 / encode_scale, is_global_scale_inversed=True), x, 1 / encode_scale)


@pytest.mark.parametrize("block", [16, 32])
def test_fp4_comes_back(device, block):
    codes, scales, values = random_fp4(130, 96, device, block)
    factor, is_nvfp4 = torch.tensor([0.5]), block == 16
    floats = flashinfer.e2m1_and_ufp8sf_scale_to_float(codes, scales.flatten(), factor, block, int(is_nvfp4))
    assert torch.equal(floats, values.float().cpu() * (0.5 if is_nvfp4 else 1))
    values[:, ::block] = 6 * values.abs().amax()
    values = values.sign() * values.abs().amax()
    plain = flashinfer.fp4_quantize(values.bfloat16(), None, block, not is_nvfp4, is_sf_swizzled_layout=False)
    back = flashinfer.e2m1_and_ufp8sf_scale_to_float(*plain, None, block, int(is_nvfp4), is_sf_swizzled_layout=False)
    torch.testing.assert_close(back, values.float().cpu(), rtol=0.125, atol=0)


@both_ways
def test_awq(device, source):
    words = torch.tensor([[0x76543210], [0x11111111]], dtype=torch.int32, device=device)
    result = source.awq_dequantize(words[:1], torch.full((1, 8), 0.5, dtype=torch.float16, device=device), words[1:])
    assert result.tolist() == [[(nibble - 1) / 2 for nibble in (0, 4, 1, 5, 2, 6, 3, 7)]]


def test_packing_bits(device):
    x, lengths = torch.rand(41) < 0.5, [3, 0, 16, 22]
    bits, indptr = x.to(device), offsets(lengths, device)

    def expected(order):
        return [byte for own in x.split(lengths) for byte in np.packbits(own.numpy(), bitorder=order).tolist()]

    assert flashinfer.packbits(bits).tolist() == np.packbits(x.numpy()).tolist()
    packed, starts = flashinfer.segment_packbits(bits, indptr)
    assert (packed.tolist(), starts.tolist()) == (expected("big"), [0, 1, 1, 3, 6])
    for function, rest in ((sgl_kernel, ()), (sgl_kernel, (4,)), (OPS, (0,)), (OPS, (4, 0))):
        function.segment_packbits(bits, indptr, starts, packed.zero_(), *rest)
        assert packed.tolist() == expected("little")
