"""Random numbers from Philox4x32-10, as sampling/random.cuh makes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from neve.ops.sampling.rules import PROPOSALS

SAMPLING, VERIFICATION = range(2)
DIRECT_DRAW, COIN, RESIDUAL_DRAW = range(PROPOSALS, PROPOSALS + 3)
_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Tensor], key: Tensor) -> Sequence[Tensor]:
    """Four words from four, each in an int64, and a key of 64 bits."""
    (a, b, c, d), low, high = counter, key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = (second >> 32 ^ b ^ low) & _WORD, second & _WORD, (first >> 32 ^ d ^ high) & _WORD, first & _WORD
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return a, b, c, d


@dataclass(frozen=True)
class Random:
    """With a value for each row."""

    seeds: Tensor
    positions: Tensor
    nodes: Tensor
    stream: int

    @classmethod
    def of_requests(cls, requests: int, nodes: int, given: Sequence[Tensor | int | None], stream: int) -> "Random":
        seed, position, key = given
        zeros = torch.zeros(requests, dtype=torch.int64)
        if seed is None:
            seed, position = key, torch.arange(requests)
        seeds, positions = ((zeros if x is None else zeros + x).repeat_interleave(nodes) for x in (seed, position))
        return cls(seeds, positions, torch.arange(nodes).repeat(requests), stream)

    def fractions(self, *uses: int) -> tuple[Tensor, Tensor]:
        """Two from [0, 1) for each row and use."""
        positions, last = self.positions[:, None], self.stream << 16 | torch.tensor(uses)
        counter = positions & _WORD, positions >> 32 & _WORD, self.nodes[:, None], last
        a, b, c, d = philox(counter, self.seeds[:, None])
        return (a << 21 | b >> 11).double() / 2**53, (c << 21 | d >> 11).double() / 2**53
