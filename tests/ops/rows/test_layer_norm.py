"""LayerNorm, against torch's own in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

import neve
from tests.support.memory import Embedded, assert_same_bits
from tests.support.rows import (
    FP32,
    FUSED_FORMATS,
    WIDTHS,
    Draw,
    assert_matches,
    assert_quantizes,
    between_guards,
    every_dtype,
)

pytestmark = pytest.mark.curated


def norm(x, weight=None, bias=None, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@every_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_any_width(device, dtype, width):
    draw = Draw(device, dtype)
    x, weight, bias, residual = draw(5, width, spread=3) + 2, draw(width), draw(width), draw(5, width)
    out = between_guards(lambda out: neve.layer_norm(x, weight, bias, out=out), x.shape, x)
    assert_matches(out, norm, x, weight, bias)

    updated = Embedded(residual)
    out = neve.add_layer_norm_(x, updated.view, weight, eps=0.1)
    assert_matches(out, lambda x, r, w: norm(x + r, w, eps=0.1), x, residual, weight)
    assert_same_bits(updated.view, x + residual)
    updated.assert_guards_intact()


@pytest.mark.parametrize("width", [100, 5120, 20000])
def test_a_large_offset_costs_no_accuracy(device, width):
    """From the sum of the squares, float32 would lose all of the variance here."""
    x = Draw(device, FP32)(3, width) + 8192
    torch.testing.assert_close(neve.layer_norm(x).double(), norm(x.double()), atol=4e-3, rtol=0)


def test_a_constant_row_gives_its_bias_even_without_eps(device):
    bias = Draw(device)(768)
    assert_same_bits(neve.layer_norm(torch.full_like(bias, 3), bias=bias, eps=0), bias)


@every_dtype
@pytest.mark.parametrize("width", [100, 3072, 20000])
@pytest.mark.parametrize(("shape", "side_dtype"), [((2, 1), None), ((2, 7), FP32), ((), FP32)], ids=str)
def test_the_diffusion_forms(device, dtype, width, shape, side_dtype):
    draw = Draw(device, dtype)
    x, residual, weight, bias = draw(2, 7, width), draw(2, 7, width, dtype=side_dtype), draw(width), draw(width)
    gate, scale, shift = draw(*shape, 3, width, dtype=side_dtype).unbind(-2)
    assert_matches(neve.layer_norm(x, scale=scale, shift=shift), lambda x, a, b: norm(x) * (1 + a) + b, x, scale, shift)

    updated = residual.clone()
    out = neve.add_layer_norm_(x, updated, weight, bias, gate=gate, scale=scale, shift=shift)
    tensors = x, residual, gate, weight, bias, scale, shift
    assert_matches(out, lambda x, r, g, w, c, a, b: norm(r + x * g, w, c) * (1 + a) + b, *tensors)
    assert_matches(updated, lambda x, r, g: r + x * g, x, residual, gate)


@pytest.mark.parametrize("width", [100, 1536, 20000])
@pytest.mark.parametrize("format", FUSED_FORMATS, ids=str)
def test_quantized_results(device, format, width):
    """With a large mean, columns past the row's end would spoil a scale if they were centred too."""
    draw = Draw(device)
    x, scale = draw(9, width) + 30, draw(width, dtype=FP32, spread=0.2)
    assert_quantizes(functools.partial(neve.layer_norm, x, scale=scale), norm(x.double()) * (1 + scale), **format)


def test_a_bias_of_another_width_is_refused(device):
    with pytest.raises(ValueError, match=r"bias.*\[64\]"):
        neve.layer_norm(torch.ones(2, 64, device=device), bias=torch.ones(32, device=device))
