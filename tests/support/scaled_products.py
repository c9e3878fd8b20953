"""torch's block-scaled products, which only Blackwell runs, worked out from the layouts of torch's own tests."""

import itertools

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("expecttest")

from torch.testing._internal.common_quantized import _floatx_unpacked_to_f32, to_blocked

_BLOCKS = {F.ScalingType.BlockWise1x16: 16, F.ScalingType.BlockWise1x32: 32}
_real_scaled_mm = F.scaled_mm


def _values(codes, scales, recipe):
    """Of `[rows, K]`, and the scales that start with its own."""
    assert codes.is_contiguous() and scales.is_contiguous() and codes.data_ptr() % 16 == scales.data_ptr() % 16 == 0
    if codes.dtype == torch.float4_e2m1fn_x2:
        pairs = codes.view(torch.uint8)
        codes = _floatx_unpacked_to_f32(torch.stack([pairs & 15, pairs >> 4], -1).flatten(1), 2, 1)
    blocks = codes.double().unflatten(1, (-1, _BLOCKS[recipe]))
    entries = torch.arange(1, blocks.shape[:2].numel() + 1, device=codes.device)
    places = to_blocked(entries.view(blocks.shape[:2])).argsort()[-len(entries) :]
    return (blocks * scales.flatten().double()[places].view(*blocks.shape[:2], 1)).flatten(1)


def _on_meta(*tensors):
    return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors]


def scaled_mm(a, b, scale_a, recipe_a, scale_b, recipe_b, swizzle_a, swizzle_b):
    assert swizzle_a == swizzle_b == F.SwizzleType.SWIZZLE_32_4_4
    left, right, of_a, of_b = _on_meta(a, b, scale_a, scale_b)
    if (a.dtype, scale_a.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu):
        # The meta check takes MXFP4's bytes for its columns, where the kernel's own check doubles them.
        left, right = (torch.empty(len(x), 2 * a.shape[1], dtype=torch.float8_e4m3fn, device="meta") for x in (a, b.T))
        right = right.T
    expected = _real_scaled_mm(left, right, of_a, recipe_a, of_b, recipe_b, swizzle_a, swizzle_b)
    return (_values(a, scale_a, recipe_a) @ _values(b.T, scale_b, recipe_b).T).to(expected.dtype)


def scaled_grouped_mm(a, b, scales_a, recipes_a, scales_b, recipes_b, swizzle_a, swizzle_b, offs):
    """Each group's scales follow those of the one before, padded to 128 rows. Rows past the last group are NaN."""
    assert swizzle_a == swizzle_b == F.SwizzleType.SWIZZLE_32_4_4 and recipes_a == recipes_b
    assert len(scales_a) == len(scales_b) == 1 + (recipes_a[0] == F.ScalingType.BlockWise1x16)
    assert offs.dtype == torch.int32 and scales_a[0].dim() == scales_b[0].dim() == 2 and len(scales_a[0]) >= len(a)
    if a.dtype == torch.float8_e4m3fn:  # Only MXFP8 has a meta check.
        torch._scaled_grouped_mm(*_on_meta(a, b, scales_a[0], scales_b[0], offs), out_dtype=torch.bfloat16)
    out, padded = torch.full((len(a), b.shape[2]), torch.nan, dtype=torch.bfloat16, device=a.device), 0
    for group, (first, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        assert first < end <= len(a)
        x = _values(a[first:end], scales_a[0][padded:], recipes_a[0])
        factor = scales_a[1][group] * scales_b[1][group] if len(scales_a) > 1 else 1
        out[first:end] = x @ _values(b[group].T, scales_b[0][group], recipes_b[0]).T * factor
        padded += -(-(end - first) // 128) * 128
    return out
