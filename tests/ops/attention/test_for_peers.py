"""NVFP4 caches, and RoPE inside attention."""

import pytest
import torch

from neve.ops.attention import for_peers
from tests.support.accuracy import assert_within_bound
from tests.support.batches import Batch, attend, dense_attention

pytestmark = pytest.mark.curated

LENGTHS = {"kv_lens": [1, 129, 700, 40], "q_lens": [1, 1, 70, 45]}


def fp4_value(code):
    sign, exponent, mantissa = code >> 3, code >> 1 & 3, code & 1
    return (-1) ** sign * (2.0 ** (exponent - 1) * (1 + mantissa / 2) if exponent else mantissa / 2)


def as_nvfp4(batch, page_size=16):
    """Fills the batch's keys and values from random codes and scales, and returns those as paged arguments."""
    device, generator = batch.q[0].device, torch.Generator().manual_seed(2)
    values = torch.tensor([fp4_value(code) for code in range(16)])
    packed, scales = Batch(batch.q, [], []), Batch(batch.q, [], [])
    for side in "kv":
        for i, rows in enumerate(getattr(batch, side)):
            codes = torch.randint(16, rows.shape, dtype=torch.uint8, generator=generator)
            scale = (torch.rand(*rows.shape[:2], rows.shape[2] // 16, generator=generator) / 2).to(torch.float8_e4m3fn)
            getattr(batch, side)[i] = (values[codes.long()] * scale.float().repeat_interleave(16, -1)).to(device)
            getattr(packed, side).append((codes[..., 0::2] + 16 * codes[..., 1::2]).to(device))
            getattr(scales, side).append(scale.to(device))
    scale_pages = scales.paged(page_size)
    return {
        **packed.paged(page_size),
        "k_block_scales": scale_pages["k_cache"],
        "v_block_scales": scale_pages["v_cache"],
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "page_size"), [(16, 16), (80, 1), (128, 16), (256, 8), (512, 16)])
def test_nvfp4_caches(device, width, page_size, dtype):
    batch = Batch.random(device, **LENGTHS, width=width, dtype=dtype)
    arguments, scales = as_nvfp4(batch, page_size), {"k_scale": 0.5, "v_scale": 3.0}
    batch.assert_matches(*attend(arguments, for_peers.paged_attention, **scales), **scales)


def test_nvfp4_values_are_read_exactly(device):
    batch = Batch.random(device, [1], heads=(4, 4))
    out, _ = attend(as_nvfp4(batch), for_peers.paged_attention)
    assert torch.equal(out, batch.v[0].bfloat16())


def rotated(x, first_position, theta, scale):
    """In float64, as products of complex numbers."""
    half = x.shape[-1] // 2
    positions = torch.arange(first_position, first_position + len(x), dtype=torch.float64, device=x.device)
    frequencies = torch.tensor([theta ** (-i / half) for i in range(half)], dtype=torch.float64, device=x.device)
    turned = torch.complex(*x.double().split(half, -1)) * (1j * positions[:, None, None] * frequencies / scale).exp()
    return torch.cat([turned.real, turned.imag], -1)


def assert_matches_rotated(batch, out, theta, scale):
    for q, k, v, own in zip(batch.q, batch.k, batch.v, out.split([len(q) for q in batch.q]), strict=True):
        request = rotated(q, len(k) - len(q), theta, scale), rotated(k, 0, theta, scale), v
        exact, plain = (dense_attention(*request, dtype)[0] for dtype in (torch.float64, out.dtype))
        assert_within_bound(own, exact, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("width", "theta", "scale"), [(64, 1e4, 1.0), (72, 1e4, 0.1), (128, 5e5, 8.0), (512, 1e4, 1.0)]
)
def test_rope_inside_attention(device, width, theta, scale, dtype):
    batch = Batch.random(device, **LENGTHS, width=width, dtype=dtype)
    for arguments, operator in (
        (batch.paged(), for_peers.paged_attention),
        (batch.ragged(), for_peers.ragged_attention),
    ):
        out, _ = attend(arguments, operator, rope_theta=theta, rope_scale=scale)
        assert_matches_rotated(batch, out, theta, scale)


@pytest.mark.parametrize("cache", ["fp8", "nvfp4"])
def test_rope_on_a_narrow_cache(device, cache):
    batch = Batch.random(device, **LENGTHS, cache_dtype=torch.float8_e4m3fn)
    arguments = as_nvfp4(batch) if cache == "nvfp4" else batch.paged()
    assert_matches_rotated(batch, attend(arguments, for_peers.paged_attention, rope_theta=1e4)[0], 1e4, 1.0)


@pytest.mark.gpu
def test_rope_stays_accurate_at_late_positions(gpu):
    batch = Batch.random(gpu, [200_000], heads=(8, 1), width=64, dtype=torch.float16)
    assert_matches_rotated(batch, attend(batch.paged(), for_peers.paged_attention, rope_theta=1e4)[0], 1e4, 1.0)
