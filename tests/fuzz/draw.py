"""Seeded choices of sizes, values and layouts."""

import math
import random

import torch

from tests.support.memory import Embedded

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Draw:
    def __init__(self, seed):
        self._random = random.Random(seed)
        torch.manual_seed(self._random.getrandbits(32))
        self.half, self.float = self.one(BF16, FP16), self.one(BF16, FP16, FP32)

    def one(self, *choices):
        return self._random.choice(choices)

    def flag(self):
        return self.one(False, True)

    def maybe(self, value, chance=0.35):
        return value if self._random.random() < chance else None

    def size(self, most, step=1, least=1):
        """Spread evenly over the magnitudes, and often beside a power of two."""
        value = (most / step) ** self._random.random() ** 0.6
        if self.flag():
            value = 2 ** round(math.log2(value)) + self.one(-1, 0, 1)
        return max(least, min(int(value), most // step)) * step

    def lengths(self, count, most):
        return [self.one(0, 1, *[self.size(most)] * 4) for _ in range(count)]

    def leading(self, most):
        return self.one((self.size(most),), (self.size(most),), (self.size(3), self.size(max(most // 3, 1))), ())

    def values(self, *shape, dtype=None, spread=1.0):
        return (spread * torch.randn(shape)).to(dtype or self.float)

    def ids(self, end, *shape):
        """A few are out of range."""
        return torch.randint(end, shape).where(torch.rand(shape) < 0.9, torch.tensor(self.one(-1, end)))

    def lay_out(self, tensor, device, *, aligned=False):
        """As a view that any operator must take, with what checks the memory around it."""
        if tensor.dtype in (torch.int32, torch.int64):
            tensor = tensor.to(self.one(torch.int32, torch.int64))
        tensor = tensor.to(device, copy=True)
        if tensor.dim() < 2 or self.flag():
            return tensor, None
        if tensor.dtype == torch.bool:
            view, guarded = self.lay_out(tensor.view(torch.uint8), device)
            return view.view(torch.bool), guarded
        swapped = tensor.dim() > 2 and self.flag()
        guarded = Embedded(
            tensor.transpose(-2, -3) if swapped else tensor, margin=16 if aligned else self.one(16, 8, 3)
        )
        return guarded.view.transpose(-2, -3) if swapped else guarded.view, guarded
