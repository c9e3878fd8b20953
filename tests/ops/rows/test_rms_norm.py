"""The norms, against torch's own in float64."""

import pytest
import torch
import torch.nn.functional as F

import neve
from tests.support.memory import Embedded, assert_same_bits, poisoned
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


def norm(x, weight=None, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


@every_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_any_width(device, dtype, width):
    draw = Draw(device, dtype)
    x, weight, residual = draw(5, width, spread=3), draw(width), draw(5, width)
    assert_matches(between_guards(lambda out: neve.rms_norm(x, weight, out=out), x.shape, x), norm, x, weight)

    updated = Embedded(residual)
    out = neve.add_rms_norm_(x, updated.view, weight, eps=0.1)
    assert_matches(out, lambda x, r, w: norm(x + r, w, 0.1), x, residual, weight)
    assert_same_bits(updated.view, x + residual)
    updated.assert_guards_intact()


@pytest.mark.parametrize("weight_dtype", [None, FP32], ids=str)
def test_gemmas_weight_and_none(device, weight_dtype):
    draw = Draw(device)
    x, weight = draw(3, 2304), draw(2304, dtype=weight_dtype, spread=0.1)
    assert_matches(neve.rms_norm(x, weight, weight_offset=1), lambda x, w: norm(x, 1 + w), x, weight)
    assert_matches(neve.rms_norm(x), norm, x)


def test_the_norm_is_of_the_sum_before_it_is_rounded(device):
    residual, x = torch.full((2, 64), 256.0).bfloat16().to(device), torch.zeros(2, 64).bfloat16().to(device)
    x[:, 0] = 0.75
    out = neve.add_rms_norm_(x, residual, shift=torch.full((64,), -1.0, device=device))
    assert (residual == 256).all() and out[0, 0].item() == pytest.approx(0.75 / 256 * 63 / 64, rel=0.01)


@every_dtype
@pytest.mark.parametrize("width", [100, 2048, 20000])
@pytest.mark.parametrize(("shape", "side_dtype"), [((2, 1), None), ((2, 7), FP32), ((7,), None), ((), FP32)], ids=str)
def test_the_diffusion_forms(device, dtype, width, shape, side_dtype):
    draw = Draw(device, dtype)
    x, residual, weight = draw(2, 7, width), draw(2, 7, width), draw(width)
    gate, scale, shift = draw(*shape, 3, width, dtype=side_dtype).unbind(-2)
    out = neve.rms_norm(x, scale=scale, shift=shift, eps=1e-5)
    assert_matches(out, lambda x, a, b: norm(x, eps=1e-5) * (1 + a) + b, x, scale, shift)

    updated = residual.clone()
    out = neve.add_rms_norm_(x, updated, weight, gate=gate, scale=scale)
    assert_matches(out, lambda x, r, w, g, a: norm(r + x * g, w) * (1 + a), x, residual, weight, gate, scale)
    assert_matches(updated, lambda x, r, g: r + x * g, x, residual, gate)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x.view(6, 12, 128)[:, 4:8], id="heads-of-a-fused-buffer"),
        pytest.param(lambda x: x.view(2, 3, 3, 4, 128).permute(2, 0, 3, 1, 4)[1:], id="five-permuted-dimensions"),
        pytest.param(lambda x: x[1:1281].view(10, 128), id="one-element-in"),
        pytest.param(lambda x: x[128:256], id="one-dimension"),
    ],
)
def test_in_place_on_a_view(device, view):
    draw = Draw(device)
    buffer, weight = draw(6 * 12 * 128), draw(128)
    before = buffer.clone()
    neve.rms_norm(view(buffer), weight, out=view(buffer))
    assert_matches(view(buffer), norm, view(before), weight)
    view(before).copy_(view(buffer))
    assert_same_bits(buffer, before)


def test_a_zero_row_gives_zeros_even_without_an_epsilon(device):
    x = Draw(device)(3, 256)
    x[1] = 0
    out = neve.rms_norm(x, eps=0)
    assert (out[1] == 0).all()
    assert_matches(out[::2], lambda x: norm(x, eps=0.0), x[::2])
    for eps in (0, 1e-6):
        assert (neve.dequantize(neve.rms_norm(x, eps=eps, quant="fp8", quant_block=(1, 128)))[1] == 0).all()


@pytest.mark.parametrize(("rows", "width"), [(70000, 128), (700, 4096)])
def test_a_rows_bits_do_not_depend_on_the_batch(device, rows, width):
    draw = Draw(device)
    x, weight = draw(rows, width), draw(width)
    out = neve.rms_norm(x, weight)
    assert_matches(out, norm, x, weight)
    assert_same_bits(neve.rms_norm(x[-3:], weight), out[-3:])


def normed_and_turned(interleaved):
    def formula(x, weight, cos, sin):
        heads = norm(x, weight).unflatten(-1, (-1, 2 * cos.shape[-1]))
        a, b = (heads[..., 0::2], heads[..., 1::2]) if interleaved else heads.chunk(2, -1)
        turned = a * cos - b * sin, a * sin + b * cos
        return (torch.stack(turned, -1) if interleaved else torch.cat(turned, -1)).reshape(x.shape)

    return formula


@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "head_dim"), [(32, 128), (9, 64), (2, 256), (7, 96), (3, 16), (5, 22), (130, 128)])
def test_the_norm_with_rope(device, dtype, interleaved, heads, head_dim):
    draw = Draw(device, dtype)
    x, weight = draw(2, 3, heads * head_dim), draw(heads * head_dim)
    for angles in (draw(2, heads, 3, head_dim // 2).transpose(1, 2), draw(1, 3, 1, head_dim // 2, dtype=FP32)):
        cos, sin = angles.cos(), angles.sin()
        out = neve.rms_norm_rope(x, weight, cos, sin, interleaved=interleaved)
        assert_matches(out, normed_and_turned(interleaved), x, weight, cos, sin)
        if x.shape[-1] <= 8192:
            again = x.clone()
            assert_same_bits(neve.rms_norm_rope(again, weight, cos, sin, interleaved=interleaved, out=again), out)


@pytest.mark.parametrize("width", [4096, 102])
def test_an_angle_for_each_element(device, width):
    x, cos, sin = Draw(device)(3, 5, width)

    def formula(x, cos, sin):
        x, out = norm(x, eps=0.0), torch.empty_like(x)
        out[:, 0::2] = x[:, 0::2] * cos[:, 0::2] - x[:, 1::2] * sin[:, 0::2]
        out[:, 1::2] = x[:, 1::2] * cos[:, 1::2] + x[:, 0::2] * sin[:, 1::2]
        return out

    assert_matches(neve.rms_norm_rope(x, None, cos, sin, eps=0, interleaved=True), formula, x, cos, sin)


@pytest.mark.parametrize("options", FUSED_FORMATS, ids=str)
@pytest.mark.parametrize("width", [128, 1001, 7168, 20480])
def test_a_quantised_result(device, width, options):
    draw = Draw(device)
    x, weight, residual = draw(9, width), draw(width), draw(9, width)
    assert_quantizes(lambda **o: neve.rms_norm(x, weight, **o), norm(x.double(), weight.double()), **options)
    updated, exact = residual.clone(), norm(x.double() + residual.double(), weight.double())
    assert_quantizes(lambda **o: neve.add_rms_norm_(x, updated, weight, **o), exact, **options)
    assert_same_bits(updated, x + residual)


@every_dtype
def test_the_diffusion_forms_in_fp8(device, dtype):
    draw = Draw(device, dtype)
    x, weight, angles, (scale, shift) = draw(2, 5, 2048), draw(2048), draw(2, 5, 32, 32), draw(2, 2, 1, 2048)
    tensors = x, weight, angles.cos(), angles.sin()
    exact = normed_and_turned(False)(*(tensor.double() for tensor in tensors))
    assert_quantizes(lambda **o: neve.rms_norm_rope(*tensors, **o), exact, quant="fp8", quant_scale=1.0)
    exact = norm(x.double()) * (1 + scale.double()) + shift.double()
    assert_quantizes(
        lambda **o: neve.rms_norm(x, scale=scale, shift=shift, **o), exact, quant="fp8", quant_block=(1, 128)
    )


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp6"])
def test_other_formats_are_those_of_the_rounded_result(format):
    x = Draw("cuda")(5, 512)
    ours, expected = neve.rms_norm(x, quant=format), neve.quantize(neve.rms_norm(x), format)
    assert_same_bits(
        [ours.data, ours.scale, neve.dequantize(ours)], [expected.data, expected.scale, neve.dequantize(expected)]
    )


def test_out_decides_the_layout_of_the_scales(device):
    x = Draw(device)(5, 512)
    scales = poisoned((4, 8), FP32, device)
    codes = poisoned(x.shape, torch.float8_e4m3fn, device)
    out = neve.Quantized(codes, scales.T[:5], format="fp8", block=(1, 128), scale_layout="column")
    assert neve.rms_norm(x, quant="fp8", quant_block=(1, 128), out=out) is out
    expected = neve.rms_norm(x, quant="fp8", quant_block=[1, 128])
    assert_same_bits([out.data, out.scale], [expected.data, expected.scale])
    assert scales[:, 5:].isnan().all()


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": zeros(8, 64).T}, ValueError, "last dimension of x must be contiguous"),
        ({"x": zeros(4, 0)}, ValueError, "width of at least 1"),
        ({"x": zeros(1, 1, 1, 1, 4, 64)}, neve.UnsupportedError, "x has 6 dimensions"),
        ({"x": zeros(4, 64, dtype=torch.float64)}, neve.UnsupportedError, "x is float64"),
        ({"weight": zeros(32)}, ValueError, r"weight must have shape \[64\]"),
        ({"weight": zeros(64, dtype=torch.int16)}, TypeError, "weight must be .*float32"),
        ({"weight_offset": 1}, ValueError, "weight_offset is added to weight"),
        ({"eps": -1}, ValueError, "eps must be finite"),
        ({"scale": zeros(3, 64)}, ValueError, r"scale must end in \[64\] and broadcast to \[4, 64\]"),
        ({"out": zeros(4, 32)}, ValueError, r"out must have shape \[4, 64\]"),
        ({"out": zeros(1, 64).expand(4, 64)}, ValueError, "out is written"),
        ({"quant_block": (1, 128)}, ValueError, "need quant"),
        ({"quant": "fp7"}, ValueError, "quant must be one of 'fp8'"),
        ({"quant": "fp8", "out": zeros(4, 64)}, TypeError, "out must be a Quantized"),
        ({"quant": "fp8", "quant_scale": 0}, ValueError, "quant_scale must be finite"),
    ],
)
def test_what_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        neve.rms_norm(**{"x": zeros(4, 64), **options})


def test_angles_of_the_wrong_shape_and_a_missing_residual_are_refused():
    with pytest.raises(ValueError, match=r"cos must be \[\*, heads or 1, head dim / 2\]"):
        neve.rms_norm_rope(zeros(4, 64), None, zeros(4, 64), zeros(4, 64))
    with pytest.raises(TypeError, match="residual must be a tensor"):
        neve.add_rms_norm_(zeros(4, 64), None)


@pytest.mark.parametrize("width", [640, 1003, 20000])
def test_a_float32_residual_keeps_its_precision(device, width):
    x, weight = Draw(device)(9, width), Draw(device)(width)
    residual = torch.randn(9, width, device=device)
    summed = residual + x
    result = neve.add_rms_norm_(x, residual, weight)
    assert_same_bits(residual, summed)
    torch.testing.assert_close(result, F.rms_norm(summed, [width], weight.float(), 1e-6).to(x.dtype))


@pytest.mark.parametrize(("rows", "other"), [(torch.bfloat16, torch.float16), (torch.float32, torch.bfloat16)], ids=str)
def test_a_weight_may_have_another_dtype_than_its_rows(device, rows, other):
    x, weight = torch.randn(5, 200, device=device).to(rows), torch.randn(200, device=device).to(other)
    exact = torch.nn.functional.rms_norm(x.double(), [200], weight.double(), eps=1e-6)
    torch.testing.assert_close(neve.rms_norm(x, weight), exact.to(rows))
