"""Row operators and quantised layouts as the peers define them, in float64."""

import torch

from tests.support.accuracy import assert_within_bound
from tests.support.peer_attention import fp4_value

E4M3 = torch.float8_e4m3fn


def assert_rounded(actual, exact, dtype=torch.bfloat16):
    assert_within_bound(actual, exact, exact.to(dtype))


def normed(x, eps):
    return x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt()


def angle_table(angles):
    return angles.cos().float(), angles.sin().float()


def turned(x, cos, sin, interleaved=False):
    """x is [..., heads, head dim] and the angles [..., pairs], or [..., heads, pairs]."""
    pairs, result = cos.shape[-1], x.double().clone()
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turn = torch.complex(cos.double(), sin.double())
    z = torch.complex(result[..., first], result[..., second]) * (turn if turn.dim() == x.dim() else turn[..., None, :])
    result[..., first], result[..., second] = z.real, z.imag
    return result


def small_integers(*shape, dtype=E4M3, device="cpu"):
    """Products of these are exact."""
    return torch.randint(-2, 3, shape).to(device, dtype)


def powers_of_two(*shape, device="cpu"):
    return (2.0 ** torch.randint(-2, 2, shape)).to(device)


def scaled_values(codes, scales, rows=1, columns=128):
    spread = scales.double().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return codes.double() * spread[..., : codes.shape[-2], : codes.shape[-1]]


def assert_equals(actual, exact, dtype=torch.bfloat16):
    torch.testing.assert_close(actual, exact.to(dtype), rtol=0, atol=0)


def assert_in_fp8_groups(codes, scales, exact, group=128):
    """Each group's scale takes its largest value to 448, and each code is the nearest but for rounding."""
    exact = exact.reshape(-1, exact.shape[-1])
    expected = exact.unflatten(-1, (-1, group)).abs().amax(-1) / 448
    torch.testing.assert_close(scales.double().reshape(expected.shape), expected, rtol=1e-4, atol=0)
    error = (scaled_values(codes.reshape(exact.shape), scales.reshape(expected.shape), 1, group) - exact).abs()
    assert codes.dtype == E4M3 and (error <= exact.abs() / 15 + expected.repeat_interleave(group, -1) / 1000).all()


def swizzle_places(rows, columns):
    """Each scale's byte, and the number of bytes."""
    r, c, padded = torch.arange(rows)[:, None], torch.arange(columns), -(-columns // 4) * 4
    return (r // 128 * (padded // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4, -(
        -rows // 128
    ) * 128 * padded


def swizzled_bytes(scales):
    places, size = swizzle_places(*scales.shape)
    flat = torch.zeros(size, dtype=torch.uint8).index_put_((places,), scales.view(torch.uint8))
    return flat.view(-(-len(scales) // 128) * 128, -1)


def fp4_values(codes, high_first=False):
    nibbles = [codes.cpu().long() % 16, codes.cpu().long() // 16]
    table = torch.tensor([fp4_value(code) for code in range(16)], dtype=torch.float64)
    return table[torch.stack(nibbles[::-1] if high_first else nibbles, -1).flatten(-2)]


def random_fp4(rows, depth, device, block=16, high_first=False):
    """Codes, swizzled scales as bytes, and the values."""
    codes, scales = torch.randint(256, (rows, depth // 2), dtype=torch.uint8), powers_of_two(rows, depth // block)
    stored = swizzled_bytes(scales.to(E4M3 if block == 16 else torch.float8_e8m0fnu))
    values = scaled_values(fp4_values(codes, high_first), scales, 1, block)
    return codes.to(device), stored.to(device), values.to(device)


def assert_in_nvfp4(codes, stored, x, decode_scale, high_first=False):
    x, places = x.double().cpu(), swizzle_places(len(x), x.shape[1] // 16)[0]
    scales = stored.cpu().view(torch.uint8).flatten()[places].view(E4M3).double() * float(decode_scale)
    torch.testing.assert_close(scales, x.unflatten(-1, (-1, 16)).abs().amax(-1) / 6, rtol=1 / 15.9, atol=0)
    units = x / scales.repeat_interleave(16, -1)
    nearest = (units[..., None] - fp4_values(torch.arange(16)[:, None])[:, 0]).abs().amin(-1)
    assert ((fp4_values(codes, high_first) - units).abs() <= nearest + 1e-5).all()
