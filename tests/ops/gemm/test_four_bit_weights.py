"""The ways in which 4-bit weights are widened: every code, zero point and scale, against values worked out here."""

import pytest
import torch

import neve
from tests.support.products import BF16, FP16, FP32, ROW, force_w4a8, multiply

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
DEPTH = 256
every_packing = pytest.mark.parametrize("packs", [False, True], ids=["natural", "packed"])


@pytest.fixture(autouse=True)
def with_w4a8(patch_steps):
    force_w4a8(patch_steps)


def weights_seen(device, w, x_format, packs):
    """The product with an identity matrix, which is what the kernel takes each weight for."""
    identity = torch.eye(DEPTH)
    x = neve.quantize(identity, "fp8", block=ROW, pow2=True) if x_format == "fp8" else identity.to(x_format)
    return multiply(device, x, neve.pack_weight(w) if packs else w, FP32).cpu().double().T


def random_codes(rows):
    codes = torch.randint(16, (rows, DEPTH), dtype=torch.uint8)
    return codes.long(), codes[:, ::2] | codes[:, 1::2] << 4


def mxfp4(exponents):
    codes, data = random_codes(len(exponents))
    values = FP4[codes] * 2.0 ** exponents.double().repeat_interleave(32, 1)
    return neve.Quantized(data, (exponents + 127).to(torch.uint8), format="mxfp4"), values


@pytest.mark.parametrize("x_format", [BF16, FP16, "fp8"], ids=str)
def test_every_int4_code_under_every_zero_point(device, x_format):
    codes, data = random_codes(64)
    zeros = (torch.arange(128) // 2 % 16).view(64, 2)
    scale = torch.randint(-8, 9, (64, 2)) * 2.0 ** torch.randint(-6, 6, (64, 2))
    w = neve.Quantized(data, scale, format="int4", block=(1, 128), zeros=zeros.to(torch.uint8))
    expected = (codes - zeros.repeat_interleave(128, 1)) * scale.double().repeat_interleave(128, 1)
    assert torch.equal(weights_seen(device, w, x_format, True), expected)


@every_packing
@pytest.mark.parametrize(("x_format", "least", "most"), [(BF16, -125, 125), (FP16, -13, 13)], ids=str)
def test_mxfp4_is_exact_under_any_scale_that_x_can_hold(device, packs, x_format, least, most):
    exponents = torch.randint(least, most + 1, (64, DEPTH // 32))
    exponents[0, :2] = torch.tensor([least, most])
    w, values = mxfp4(exponents)
    assert torch.equal(weights_seen(device, w, x_format, packs), values)


@pytest.mark.gpu
@pytest.mark.parametrize("exponent", [127, 128])
def test_an_mxfp4_scale_that_overflows_spoils_its_feature_visibly_and_no_other(gpu, exponent):
    exponents = torch.zeros(8, DEPTH // 32, dtype=torch.long)
    exponents[3, 5] = exponent
    w, values = mxfp4(exponents)
    seen, others = weights_seen(gpu, w, BF16, True), torch.arange(8) != 3
    assert not seen[3].isfinite().any() and torch.equal(seen[others], values[others])


@every_packing
def test_w4a8_is_exact_while_the_mxfp4_scales_of_128_columns_span_26_binades(device, packs):
    largest = torch.randint(-60, 60, (64, DEPTH // 128)).repeat_interleave(4, 1)
    below = torch.randint(27, largest.shape)
    below[:, 0], below[:, 1] = 0, 26
    w, values = mxfp4(largest - below)
    assert torch.equal(weights_seen(device, w, "fp8", packs), values)


def test_w4a8_errs_by_less_than_2_to_the_minus_26_of_the_largest_weight_beyond_that(device):
    w, values = mxfp4(torch.tensor([[20, -7, -40, -100] * (DEPTH // 128)] * 8))
    assert (weights_seen(device, w, "fp8", True) - values).abs().max() <= 2**-26 * 6 * 2**20
