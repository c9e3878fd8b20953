"""The one timing method: replays of a CUDA graph of several calls, on inputs that rotate past L2."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Call = Callable[[], torch.Tensor]
Key = TypeVar("Key")
Timed = TypeVar("Timed")

_PASSES = 3
_ROTATED_BYTES = 150e6
_MOST_INPUT_SETS = 24
_CALLS_PER_GRAPH = 8
_REPLAYS = 7
# The first is for the card to lower its clocks to its power limit.
_SETTLING_SECONDS = _SUSTAINED_SECONDS = 1.5


def input_sets(bytes_per_call: int) -> int:
    """How many sets of inputs keep each call from finding its own in L2."""
    return min(_MOST_INPUT_SETS, math.ceil(_ROTATED_BYTES / bytes_per_call))


@functools.lru_cache(maxsize=1)
def compiled_for(case_name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Anew for each case, so that it is made for that shape."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


class Timer:
    """Times the same call on several sets of inputs. Autograd runs on its forward's stream, so it needs `eager`."""

    def __init__(self, calls: Sequence[Call], *, repeats: bool = True, eager: bool = False) -> None:
        for call in calls:
            call()
        # Kept, as they own the tensors that the graph uses.
        self._calls = list(calls) * (max(1, _CALLS_PER_GRAPH // len(calls)) if repeats else 1)
        self._replay: Callable[[], None] = self._call_all
        if not eager:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._call_all()
            self._replay = graph.replay

    def _call_all(self) -> None:
        for call in self._calls:
            call()

    def microseconds(self, rest_seconds: float = 0.15) -> float:
        # Loads that ask to be evicted first never displace what L2 holds, which must not be these very inputs.
        torch.ones(int(_ROTATED_BYTES) // 4, device="cuda").sum()
        self._replay()
        torch.cuda.synchronize()
        # Every measurement starts from a card that has rested, and so at the same clocks.
        time.sleep(rest_seconds)
        return statistics.median(self._time_replays(1) for _ in range(_REPLAYS))

    def sustained_microseconds(self) -> float:
        """The mean of calls that follow each other without a rest, as on a busy server."""
        replays_a_second = 1e6 / (self._time_replays(1) * len(self._calls))
        for _ in range(math.ceil(_SETTLING_SECONDS * replays_a_second)):
            self._replay()
        return self._time_replays(math.ceil(_SUSTAINED_SECONDS * replays_a_second))

    def _time_replays(self, count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(count):
            self._replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / (count * len(self._calls))


def medians_in_turns(timed: Mapping[Key, Timed], microseconds: Callable[[Timed, int], float]) -> dict[Key, float]:
    """They take turns, so that a drift of the card's clocks touches all alike. `microseconds` is told the pass."""
    passes = [{key: microseconds(own, number) for key, own in timed.items()} for number in range(_PASSES)]
    return {key: statistics.median(times[key] for times in passes) for key in timed}


@functools.cache
def read_bandwidth() -> float:
    """The card's rate of reading in GB/s, from a sum over 2 GiB, or over half of the free memory if that is less."""
    values = torch.randn(min(2**31, torch.cuda.mem_get_info()[0] // 2) // 4, device="cuda")
    return values.nbytes / Timer([values.sum]).microseconds() / 1e3
