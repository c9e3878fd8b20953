"""NVFP4 caches and RoPE inside attention, worked out independently."""

import torch

from tests.support.accuracy import assert_within_bound
from tests.support.batches import Batch, dense_attention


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
