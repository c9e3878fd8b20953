"""Where a call's randomness comes from, and the Philox4x32-10 numbers that sampling/random.cuh makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.sampling.filters import check_per_row, split
from neve.runtime.arrays import Array
from neve.runtime.checks import INDICES, as_integer, check_dtype, check_shape
from neve.runtime.records import A, PerCall, Strided

PROPOSALS = 16
SAMPLING, VERIFICATION = range(2)
DIRECT_DRAW, COIN, RESIDUAL_DRAW = range(PROPOSALS, PROPOSALS + 3)
_WORD = 0xFFFFFFFF
RANDOM_NAMES = {"random.seed": "seed", "random.position": "position", "random.position_constant": "position"}


class Randomness(NamedTuple, Generic[A]):
    seed: Strided[A] | None = None
    position: Strided[A] | None = None
    key: Strided[A] | None = None
    """Without seeds, this is one number from torch's generator, which advances in a replayed graph too."""
    position_constant: PerCall[int] = 0


def randomness_of(
    logits: Any, temperature: Any, seed: Any, position: Any, generator: torch.Generator | None
) -> Randomness[Tensor]:
    for name, tensor in (("logits", logits), ("seed", logits if seed is None else seed)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        if seed is not None:
            raise ValueError("seed and generator are two sources of randomness: give one")
        if generator.device.type != logits.device.type:
            raise ValueError(f"generator is on {generator.device}, but logits is on {logits.device}")
    if seed is not None:
        if position is None:
            raise ValueError("seed needs position, such as the step's number: every step would draw the same number")
        positions, constant = split(position)
        return Randomness(seed, positions, None, 0 if constant is None else as_integer("position", constant))
    if position is not None:
        raise ValueError("position counts the draws of a seed, so it needs seed")
    if isinstance(temperature, (int, float)) and temperature == 0:
        return Randomness()
    # Compiled code cannot take the keyword, even as None.
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    return Randomness(key=torch.randint(2**62, (1,), device=logits.device, **source))


def check_randomness(random: Randomness[Array], results: int) -> None:
    if random.seed is not None:
        check_dtype(random.seed, INDICES)
        check_shape(random.seed, [results], "one for each row")  # Rows with one seed would all have the same luck.
    if random.position is not None:
        check_dtype(random.position, INDICES)
        check_per_row(random.position, results)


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
    """The references' random numbers, which have a seed and a position for each row."""

    seeds: Tensor
    positions: Tensor
    nodes: Tensor
    stream: int

    @classmethod
    def of_requests(cls, requests: int, nodes: int, given: Randomness[Tensor], stream: int) -> "Random":
        seed, position = given.seed, given.position_constant if given.position is None else given.position
        zeros = torch.zeros(requests, dtype=torch.int64)
        if seed is None:
            seed, position = given.key, torch.arange(requests)
        seeds, positions = ((zeros if x is None else zeros + x).repeat_interleave(nodes) for x in (seed, position))
        return cls(seeds, positions, torch.arange(nodes).repeat(requests), stream)

    def fractions(self, *uses: int) -> tuple[Tensor, Tensor]:
        """Two from [0, 1) for each row and use."""
        positions, last = self.positions[:, None], self.stream << 16 | torch.tensor(uses)
        counter = positions & _WORD, positions >> 32 & _WORD, self.nodes[:, None], last
        a, b, c, d = philox(counter, self.seeds[:, None])
        return (a << 21 | b >> 11).double() / 2**53, (c << 21 | d >> 11).double() / 2**53
