"""The repackings, against NumPy and worked values."""

import itertools

import numpy as np
import pytest
import torch

from neve.ops.extras.awq_dequantize import awq_dequantize
from neve.ops.extras.fp6 import pack_fp6, unpack_fp6
from neve.ops.extras.packbits import packbits
from tests.support.memory import Embedded, assert_same_bits, poisoned, poisoned_allocations
from tests.support.rows import BF16, FP16, Draw

pytestmark = pytest.mark.curated


def integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high + len(shape) + shape[0]))


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(("height", "width", "group"), [(256, 4104, 128), (192, 8, 192), (6, 24, 2), (0, 8, 1)])
def test_awq(device, dtype, height, width, group):
    groups = max(height // group, 1)
    codes, zeros, scales = integers(16, height, width), integers(16, groups, width), Draw(device, dtype)(groups, width)

    def words(columns):
        by_nibble = columns.view(len(columns), width // 8, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (by_nibble << 4 * torch.arange(8)).sum(-1).int().to(device)

    with poisoned_allocations():
        out = awq_dequantize(words(codes), scales, words(zeros))
    own = torch.arange(height) // group
    assert_same_bits(out, ((codes - zeros[own]) * scales.cpu().double()[own]).to(dtype))


def test_fp6_is_big_endian(device):
    codes = torch.tensor([[0x80, 0x01, 0x1F, 0xF5, 0, 0, 0, 0x9F]], dtype=torch.uint8, device=device)
    assert pack_fp6(codes).tolist() == [[0b100000_00, 0b0001_0111, 0b11_110101, 0, 0, 0b00_111111]]


@pytest.mark.parametrize("margin", [8, 1])
@pytest.mark.parametrize("shape", [(3, 8), (2, 5, 9000), (0, 16)], ids=str)
def test_fp6_drops_two_bits_and_no_more(device, shape, margin):
    codes = integers(256, *shape).to(device, torch.uint8)
    with poisoned_allocations():
        packed = pack_fp6(Embedded(codes, margin=margin).view.view(torch.float8_e4m3fn))
        assert_same_bits(unpack_fp6(Embedded(packed, margin=margin).view), codes & 0x9F)


@pytest.mark.parametrize("bitorder", ["big", "little"])
@pytest.mark.parametrize("count", [0, 1, 8, 9, 100003])
def test_packbits(device, bitorder, count):
    x = integers(2, count + 1).bool()
    for bits in (x[:-1], x[1:]):
        with poisoned_allocations():
            out = packbits(x.to(device)[bits.storage_offset() :][:count], bitorder=bitorder)
        assert_same_bits(out, torch.from_numpy(np.packbits(bits.numpy(), bitorder=bitorder)))


@pytest.mark.parametrize("lengths", [[], [5], [0, 9, 0, 0, 16, 9001, 1, 7, 0]], ids=str)
def test_each_segment_starts_a_byte(device, lengths):
    x = integers(2, sum(lengths) + 3).bool()
    parts = [np.packbits(part.numpy(), bitorder="little") for part in x[3:].split(lengths)] if lengths else []
    offsets, out_offsets = (
        torch.tensor(list(itertools.accumulate(sizes, initial=first)), device=device)
        for sizes, first in ((lengths, 3), (map(len, parts), 2))
    )
    expected = torch.from_numpy(np.concatenate([np.zeros(2, np.uint8), *parts, np.zeros(1, np.uint8)]))
    out = poisoned(expected.shape, torch.uint8, device)
    packbits(x.to(device), bitorder="little", offsets=offsets, out_offsets=out_offsets.int(), out=out)
    assert_same_bits(out, expected)


def test_offsets_are_clamped(device):
    offsets, out_offsets = torch.tensor([[-5, 8, 2**40], [-9, 1, 2**40]], device=device)
    x, out = torch.ones(12, dtype=torch.bool, device=device), poisoned((3,), torch.uint8, device)
    assert packbits(x, offsets=offsets, out_offsets=out_offsets, out=out).tolist() == [255, 240, 0]
