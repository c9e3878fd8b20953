"""The collectives through torch.distributed."""

import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from neve.ops.comm.messages import Exchange
from neve.ops.comm.roll_call import RollCall


class Fallback:
    def __init__(self, group: dist.ProcessGroup, roll: RollCall, timeout: float) -> None:
        self._group, self._roll, self.timeout = group, roll, timeout
        self.failure: Exception | None = None

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        summed = out.copy_(x) if out.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
        self._run(dist.all_reduce, summed)
        if summed is not out:
            out.copy_(summed)

    def exchange(self, x: Tensor, out: Tensor, exchange: Exchange) -> None:
        """Sends the pieces as bytes, which every back end takes."""
        rank, ranks = self._group.rank(), self._group.size()
        sent = [x] * ranks if exchange.scatter_dim is None else x.split(list(exchange.scattered), exchange.scatter_dim)
        counts = [math.prod(exchange.piece_shape(sender, rank)) for sender in range(ranks)]
        packed = torch.cat([piece.reshape(-1) for piece in sent])
        received = x.new_empty(sum(counts))
        self._run(
            dist.all_to_all_single, received.view(torch.uint8), packed.view(torch.uint8),
            [count * x.itemsize for count in counts], [piece.nbytes for piece in sent],
        )  # fmt: skip
        places = out.split(list(exchange.gathered), exchange.gather_dim)
        for place, piece in zip(places, received.split(counts), strict=True):
            place.copy_(piece.view(place.shape))

    def _run(self, collective: Callable[..., Any], first: Tensor, *arguments: Any) -> None:
        if first.is_cuda and "nccl" in dist.get_backend(self._group):
            # A wait with a timeout would hold up the host. The process group's own applies.
            collective(first, *arguments, group=self._group)
            return
        work = collective(first, *arguments, group=self._group, async_op=True)
        try:
            work.wait(timedelta(seconds=min(self.timeout, 1e6)))
        except RuntimeError as error:
            self.failure = error
            try:
                self._roll.hold("join a collective", timeout=self.timeout)
            except TimeoutError as named:
                self.failure = named
                raise named from error
            raise
