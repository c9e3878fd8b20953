"""Collectives for tensor and sequence parallelism."""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from neve.ops.comm import checks, messages, operators
from neve.ops.comm.connection import Connection
from neve.ops.comm.fallback import Fallback
from neve.ops.comm.roll_call import RollCall
from neve.ops.comm.window import Window
from neve.runtime.checks import as_float, as_positive
from neve.runtime.tensors import describe

_NUMBERS = itertools.count()
# An open communicator may be collected during a capture, which freeing its memory would spoil. The next does that.
_DROPPED: list[Connection] = []


def _leave_to_the_next(connection: Connection) -> None:
    if connection.window:
        _DROPPED.append(connection)


class Communicator:
    """Collectives among the ranks of a process group, on the current GPU. All ranks must make the same calls in the
    same order, one stream at a time.

    Args:
        group: the default one if None. Any back end will do; it carries whatever the kernels cannot.
        max_bytes: the largest message for the kernels. Each rank holds a little over twice as much.
        timeout: how many seconds a call waits for its peers. After that its output is NaN, and the next call,
            `check` and `close` raise a `TimeoutError` that names them. In a CUDA graph it stops the GPU.

    Raises:
        RuntimeError: if there is no process group.
        ValueError, TypeError: for a limit out of range, or one that differs among the ranks.
    """

    def __init__(
        self, group: dist.ProcessGroup | None = None, *, max_bytes: int = 8 << 20, timeout: float = 600.0
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("a Communicator needs a process group: call torch.distributed.init_process_group first")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, not {type(group).__name__}")
        if (max_bytes := as_positive("max_bytes", max_bytes)) > messages.MOST_BYTES:
            raise ValueError(f"max_bytes must be at most {messages.MOST_BYTES}, not {max_bytes}")
        timeout, roll = _as_timeout(timeout), RollCall(group)
        self.rank, self.world_size = group.rank(), group.size()
        while _DROPPED:
            _DROPPED.pop().close(timeout, together=False)
        self._fallback = Fallback(group, roll, timeout)
        self._connection = Connection(roll, self.rank, max_bytes, timeout)
        self._is_closed, self._number = False, next(_NUMBERS)
        operators.COMMUNICATORS[self._number] = self
        weakref.finalize(self, _leave_to_the_next, self._connection)
        if self.fallback_reason and self.world_size > 1 and torch.cuda.is_available():
            warnings.warn(f"neve's collectives go through torch.distributed: {self.fallback_reason}", stacklevel=2)

    @property
    def fallback_reason(self) -> str | None:
        """Why no call runs on the kernels; None if they are in use."""
        return self._connection.obstacle

    @property
    def timeout(self) -> float:
        """It may be changed. A captured graph keeps the one it was captured with."""
        return self._fallback.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._fallback.timeout = _as_timeout(seconds)
        if self._connection.window:
            self._connection.window.timeout = self._fallback.timeout

    def all_reduce(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Sums x over the ranks.

        Args:
            x: of one shape and dtype on all ranks.
            out: where to write; it may be x.

        Returns:
            The sum, with the same bits on each rank.

        Raises:
            ValueError, TypeError: for a malformed call, which leaves the communicator usable.
            TimeoutError, RuntimeError: if an earlier call has failed, or the communicator is closed.
        """
        result: Tensor = operators.ALL_REDUCE(operators.AllReduce(x, out, self._number))[0]
        return result

    def all_reduce_add_rms_norm_(
        self, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-6, out: Tensor | None = None
    ) -> Tensor:
        """`add_rms_norm_(all_reduce(x), residual, weight)`, as one kernel.

        Args:
            x: `[..., width]`, this rank's part of the sum.
            residual: shaped like x, and updated in place.
            weight: `[width]`.
            eps: is added to the mean square.
            out: where to write; it may be x.

        Returns:
            The normalised rows.

        Raises:
            ValueError, TypeError: for a malformed call, which leaves the communicator usable.
            TimeoutError, RuntimeError: if an earlier call has failed, or the communicator is closed.
        """
        call = operators.AllReduceAndNorm(x, residual, weight, out, eps, self._number)
        result: Tensor = operators.ALL_REDUCE_AND_NORM(call)[0]
        return result

    def all_gather(
        self, x: Tensor, *, dim: int = 0, sizes: Sequence[int] | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Joins every rank's x, in the ranks' order.

        Args:
            x: in any dtype.
            dim: along which they are joined.
            sizes: each rank's length there, if they differ.
            out: where to write.

        Returns:
            The joined tensor.

        Raises:
            ValueError, TypeError: for a malformed call, which leaves the communicator usable.
            TimeoutError, RuntimeError: if an earlier call has failed, or the communicator is closed.
        """
        return self._exchange(x, out, checks.plan_all_gather(describe("x", x), dim, sizes, self.rank, self.world_size))

    def all_to_all(
        self, x: Tensor, *, scatter_dim: int, gather_dim: int, sizes: Sequence[int] | None = None,
        sizes_dim: int | None = None, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Sends each rank its part of x, and joins what arrives.

        Args:
            x: in any dtype.
            scatter_dim: along which x is cut; rank r gets the r-th part.
            gather_dim: along which what arrives is joined.
            sizes, sizes_dim: each rank's share of that dimension, which is the earlier of the two by default: the
                tokens of `[batch, tokens, heads, head dim]`, in either direction. The other is shared evenly.
            out: where to write.

        Returns:
            The joined tensor.

        Raises:
            ValueError, TypeError: for a malformed call, which leaves the communicator usable.
            TimeoutError, RuntimeError: if an earlier call has failed, or the communicator is closed.
        """
        exchange = checks.plan_all_to_all(
            describe("x", x), scatter_dim, gather_dim, sizes, sizes_dim, self.rank, self.world_size
        )
        return self._exchange(x, out, exchange)

    def check(self) -> None:
        """Waits for the calls so far.

        Raises:
            TimeoutError: naming the ranks that missed a call.
            RuntimeError: if the ranks made different calls, or the communicator is closed.
        """
        try:
            if self._connection.window:
                torch.cuda.synchronize(self._connection.window.device)
        finally:
            # A failure in a CUDA graph stops the GPU with an assertion, which does not say which peer it was.
            self._raise_failure()

    def close(self) -> None:
        """Frees the buffers. Graphs that hold its calls must not run afterwards.

        Raises:
            TimeoutError, RuntimeError: as `check` does. The buffers are freed all the same.
        """
        if self._is_closed:
            return
        try:
            self.check()
        except BaseException:
            self._is_closed = True
            with contextlib.suppress(RuntimeError):  # A GPU that an assertion has stopped frees nothing.
                self._connection.close(self.timeout, together=False)
            raise
        self._is_closed = True
        self._connection.close(self.timeout, together=self._connection.window is not None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, x: Tensor, out: Tensor | None, exchange: messages.Exchange) -> Tensor:
        _, scatter_dim, gather_dim, scattered, gathered = exchange
        call = operators.ExchangeCall(
            x, out, scatter_dim, gather_dim, tuple(scattered), tuple(gathered), self.rank, self._number
        )
        result: Tensor = operators.EXCHANGE(call)[0]
        return result

    def _raise_failure(self) -> None:
        if self._is_closed:
            raise RuntimeError("the communicator is closed")
        if self._fallback.failure:
            raise self._fallback.failure
        if self._connection.window:
            self._connection.window.raise_failure()

    def _carriers(self, x: Tensor) -> tuple[Window | None, Fallback]:
        self._raise_failure()
        window = self._connection.window if x.is_cuda else None
        if window and x.device != window.device:
            raise ValueError(f"x is on {x.device}, but the communicator was made on {window.device}")
        return window, self._fallback


def _as_timeout(seconds: float) -> float:
    return as_float("timeout", seconds, low=0.001)
