"""The number formats, over all their codes, against ml_dtypes."""

import numpy as np
import pytest
import torch

import neve
from tests.support.memory import assert_same_bits

ml_dtypes = pytest.importorskip("ml_dtypes")
pytestmark = pytest.mark.curated

# The type of a code, and what its value is divided by.
TYPES = {
    "fp8": (ml_dtypes.float8_e4m3fn, 1),
    "fp8_e5m2": (ml_dtypes.float8_e5m2, 1),
    "fp6": (ml_dtypes.float6_e2m3fn, 64),
    "nvfp4": (ml_dtypes.float4_e2m1fn, 1),
}


def values_of(dtype, bits=None):
    return np.arange(2 ** (bits or ml_dtypes.finfo(dtype).bits), dtype=np.uint8).view(dtype).astype(np.float32)


def packed(codes, format):
    if format == "nvfp4":
        return codes[..., 0::2] | codes[..., 1::2] << 4
    if format == "fp6":
        return np.packbits(np.unpackbits(codes[..., None], axis=-1)[..., 2:].reshape(len(codes), -1), axis=-1)
    return codes


def around(points):
    """The points, the middles between them, and the neighbours of both in float32."""
    points = np.unique(points[np.isfinite(points)])
    points = np.concatenate([points, (points[1:] + points[:-1]) / 2, [-0.0, 1e-45, 1e30, -1e30]]).astype(np.float32)
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


@pytest.mark.parametrize("format", TYPES)
def test_every_code_is_rounded_to(device, format):
    dtype, divisor = TYPES[format]
    largest = float(ml_dtypes.finfo(dtype).max)
    points = around(values_of(dtype))
    # In NVFP4 the last value of each row gives its block a scale of 1.
    points = points[np.abs(points) <= largest] if format == "nvfp4" else np.append(points, np.float32([1e30, -1e30]))
    x = np.concatenate([np.resize(points, (len(points), 15)), np.full((len(points), 1), largest, np.float32)], 1)
    ours = neve.quantize(torch.from_numpy(x / divisor).to(device), format, scale=1.0)
    expected = np.clip(x, -largest, largest).astype(dtype).view(np.uint8)
    assert_same_bits(ours.data.view(torch.uint8), torch.from_numpy(packed(expected, format)))


def test_int8_rounds_to_even_and_saturates(device):
    x = around(np.arange(-130, 130, dtype=np.float32))
    ours = neve.quantize(torch.from_numpy(x).to(device), "int8", scale=1.0)
    assert_same_bits(ours.data, torch.from_numpy(np.clip(np.rint(x), -128, 127).astype(np.int8)))
    codes = torch.arange(-128, 128, device=device)
    x = neve.Quantized(codes.to(torch.int8), torch.tensor(0.5, device=device), format="int8")
    assert torch.equal(neve.dequantize(x), codes.bfloat16() / 2)


def assert_same_values(ours, expected):
    largest = np.finfo(np.float32).max
    expected = torch.from_numpy(np.clip(expected, -largest, largest).astype(np.float32))
    torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "fp6"])
def test_every_code_is_read(device, format):
    dtype, divisor = TYPES[format]
    values = values_of(dtype)[None]
    data = torch.from_numpy(packed(np.arange(values.size, dtype=np.uint8)[None], format)).to(device)
    data = data.view({"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2, "fp6": torch.uint8}[format])
    x = neve.Quantized(data, torch.ones(1, device=device), format=format)
    assert_same_values(neve.dequantize(x, dtype=torch.float32), values / divisor)


@pytest.mark.parametrize(
    ("format", "scale_type"), [("nvfp4", ml_dtypes.float8_e4m3fn), ("mxfp4", ml_dtypes.float8_e8m0fnu)]
)
def test_every_fp4_code_is_read_under_every_scale(device, format, scale_type):
    codes = np.tile(np.arange(16, dtype=np.uint8), (256, 1))
    data, scales = torch.from_numpy(packed(codes, "nvfp4")), torch.arange(256, dtype=torch.uint8)[:, None]
    x = neve.Quantized(data.to(device).view(torch.float4_e2m1fn_x2), scales.to(device), format=format)
    expected = values_of(ml_dtypes.float4_e2m1fn) * values_of(scale_type, 8).astype(np.float64)[:, None]
    assert_same_values(neve.dequantize(x, dtype=torch.float32), expected)


def test_every_nvfp4_scale_is_rounded_to(device):
    wanted = np.abs(around(values_of(ml_dtypes.float8_e4m3fn)))
    x = np.pad(6 * wanted[:, None], ((0, 0), (3, 12)))
    ours = neve.quantize(torch.from_numpy(x).to(device), "nvfp4", scale=1.0)
    expected = np.minimum(x.max(1, keepdims=True) / np.float32(6), 448).astype(ml_dtypes.float8_e4m3fn)
    assert_same_bits(ours.scale.view(torch.uint8), torch.from_numpy(expected.view(np.uint8)))


@pytest.mark.parametrize(("format", "largest"), [("mxfp4", 6), ("mxfp8", 448)])
def test_an_mx_scale_is_the_least_power_of_two_that_needs_no_saturation(device, format, largest):
    powers = np.ldexp(1.0, np.arange(-126, 118))
    x = np.float32(largest * powers[:, None] * [0.51, 1, 1.01]).repeat(32, 1)
    ours = neve.quantize(torch.from_numpy(x).to(device), format)
    expected = (powers[:, None] * [1, 1, 2]).astype(ml_dtypes.float8_e8m0fnu)
    assert_same_bits(ours.scale.view(torch.uint8), torch.from_numpy(expected.view(np.uint8)))
