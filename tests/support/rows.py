"""Inputs and checks for the row operators."""

import pytest
import torch
import torch.nn.functional as F

import neve
from tests.support.accuracy import assert_within_bound
from tests.support.memory import Embedded, poisoned, poisoned_allocations

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
every_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
# Below a run, in part of a warp, odd, in several warps, in the largest team, and beyond it.
WIDTHS = [1, 8, 12, 128, 520, 1001, 2880, 3420, 14336, 16384, 16392, 20001, 53248]
GATES = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "gpt_oss": lambda gate, up: gate * (1.702 * gate).sigmoid() * (up + 1),
    "relu2": lambda gate, up: gate.relu().square() * up,
}


class Draw:
    def __init__(self, device, dtype=BF16):
        self.device, self.dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape, dtype=None, spread=1):
        return (spread * torch.randn(shape, generator=self._generator)).to(self.device, dtype or self.dtype)


def assert_matches(actual, formula, *tensors):
    """`formula` is run in float64, and in the result's type."""
    exact, plain = (formula(*(x.to(dtype) for x in tensors)) for dtype in (torch.float64, actual.dtype))
    assert_within_bound(actual, exact, plain)


def between_guards(operator, shape, like):
    """The result of `operator(out)`, written over NaN."""
    out = Embedded(poisoned(shape, like.dtype, like.device))
    assert operator(out.view) is out.view
    out.assert_guards_intact()
    return out.view


def gated(sums, activation, interleaved=False, limit=None):
    gate, up = (sums[..., ::2], sums[..., 1::2]) if interleaved else sums.chunk(2, -1)
    return GATES[activation](*((gate.clamp(max=limit), up.clamp(-limit, limit)) if limit else (gate, up)))


def table(rows, pairs, device, dtype=FP32, first=0):
    """As engines keep it: the cosines and the sines are halves of one tensor."""
    frequencies = 1e4 ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
    angles = torch.arange(first, first + rows, dtype=torch.float64)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1).to(device, dtype).chunk(2, 1)


def turned(interleaved):
    def formula(x, cos, sin):
        pairs, out = torch.arange(cos.shape[-1]), x.clone()
        real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
        wide = torch.promote_types(x.dtype, FP32)
        numbers = torch.complex(x[..., real].to(wide), x[..., imaginary].to(wide))
        product = numbers * torch.complex(cos.to(wide), sin.to(wide))[..., None, :]
        out[..., real], out[..., imaginary] = product.real.to(x.dtype), product.imag.to(x.dtype)
        return out

    return formula


FUSED_FORMATS = [
    {"quant": "fp8", "quant_block": (1, -1)},
    {"quant": "fp8", "quant_block": (1, 128)},
    {"quant": "fp8", "quant_scale": 0.05},
    {"quant": "fp8"},
    {"quant": "fp8", "quant_block": (128, 128)},
    {"quant": "int8", "quant_block": (1, -1)},
    {"quant": "fp8_e5m2", "quant_block": (1, 32)},
    {"quant": "fp8", "quant_block": (1, 128), "quant_scale": 0.05},
]


def assert_quantizes(operator, exact, *, quant, quant_block=None, quant_scale=None, is_rounded=False):
    """`operator(**options)` is within one code of the quantised float64 result, under nearly the same scales."""
    with poisoned_allocations():
        ours = operator(quant=quant, quant_block=quant_block, quant_scale=quant_scale)
    expected = neve.quantize(exact.float().cpu(), quant, block=quant_block, scale=quant_scale)
    assert (ours.format, ours.block, ours.shape) == (expected.format, expected.block, exact.shape)
    # Otherwise the result is rounded first.
    is_fused = quant_block is None if quant_scale else quant_block is not None and quant_block[0] == 1
    is_fused = is_fused and not is_rounded
    torch.testing.assert_close(
        ours.scale.cpu().float(), expected.scale.float(), atol=0, rtol=1e-5 if is_fused else 2**-8
    )

    def ranks(codes):
        signed = codes.cpu().view(torch.int8).int()
        return signed if quant == "int8" else signed.where(signed >= 0, -(signed & 0x7F))

    # Only values on the edge between two codes may differ, unless they were rounded first.
    steps = (ranks(ours.data) - ranks(expected.data)).abs()
    assert steps.max() <= 1 and steps.float().mean() < (0.01 if is_fused else 0.1)
