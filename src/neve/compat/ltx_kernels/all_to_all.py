"""Moves `[batch, tokens, heads, head dim]` between a share of the tokens and a share of the heads."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import neve
from neve.ops.comm.messages import MOST_BYTES


class All2All:
    """A result is always a tensor of its own, whatever `copy_out` says."""

    def __init__(
        self, rank: int, world_size: int, seqlen: int, hidden_dim: int, num_sms: int, tensor_dtype: torch.dtype,
        group: dist.ProcessGroup | None = None, timeout_seconds: float | None = None,
    ) -> None:  # fmt: skip
        if (rank, world_size) != (of_group := (dist.get_rank(group), dist.get_world_size(group))):
            raise ValueError(
                f"rank and world_size are {rank} and {world_size}, but the group's are {of_group[0]} and {of_group[1]}"
            )
        self.rank, self.world_size, self.num_sms, self.tensor_dtype = rank, world_size, num_sms, tensor_dtype
        self.buffer_size = seqlen * hidden_dim * tensor_dtype.itemsize
        self._communicator = neve.Communicator(group, max_bytes=min(max(self.buffer_size, 1), MOST_BYTES))
        self._tokens: list[int] | None = None
        if timeout_seconds is not None:
            self.set_timeout_seconds(timeout_seconds)

    def set_rank_tokens(self, rank_num_tokens: Sequence[int]) -> None:
        self._tokens = list(rank_num_tokens)

    def set_timeout_seconds(self, seconds: float) -> None:
        self._communicator.timeout = seconds

    def send_recv_heads(self, x: Tensor, *, copy_out: bool = False) -> Tensor:
        return self._communicator.all_to_all(x, scatter_dim=2, gather_dim=1, sizes=self._tokens)

    def gather_heads(self, x: Tensor, *, copy_out: bool = False) -> Tensor:
        return self._communicator.all_to_all(x, scatter_dim=1, gather_dim=2, sizes=self._tokens)

    def allgather(self, x: Tensor, *, copy_out: bool = False) -> Tensor:
        return self._communicator.all_gather(x, dim=1, sizes=self._tokens)

    def destroy(self) -> None:
        self._communicator.close()
