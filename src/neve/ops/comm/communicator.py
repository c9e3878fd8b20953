"""Collectives for tensor and sequence parallelism."""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from neve.ops.comm import plan, rules
from neve.ops.comm.connection import Connection
from neve.ops.comm.fallback import Fallback
from neve.ops.comm.roll_call import RollCall
from neve.ops.comm.window import Window
from neve.ops.norm.rms_norm import add_rms_norm_
from neve.ops.norm.rules import plan_rms_norm
from neve.runtime import tensors
from neve.runtime.library import define_op
from neve.runtime.rules import FLOATS, INDICES, Arrays, as_float, as_positive, check_dtype

# An op takes no objects, so it finds its communicator by number.
_NUMBERS = itertools.count()
_BY_NUMBER: "weakref.WeakValueDictionary[int, Communicator]" = weakref.WeakValueDictionary()


class Communicator:
    """Collectives among the ranks of a process group, on the current GPU. All ranks must make the same calls in the
    same order, one stream at a time.

    Args:
        group: the default one if None. Any back end will do; it carries whatever the kernels cannot.
        max_bytes: the largest message for the kernels. Each rank holds a little over twice as much.
        timeout: how many seconds a call waits for its peers. After that its output is NaN, and the next call,
            `check` and `close` raise a `TimeoutError` that names them. In a CUDA graph it stops the GPU.
    """

    def __init__(
        self, group: dist.ProcessGroup | None = None, *, max_bytes: int = 8 << 20, timeout: float = 600.0
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("a Communicator needs a process group: call torch.distributed.init_process_group first")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, not {type(group).__name__}")
        if (max_bytes := as_positive("max_bytes", max_bytes)) > plan.MOST_BYTES:
            raise ValueError(f"max_bytes must be at most {plan.MOST_BYTES}, not {max_bytes}")
        timeout, roll = _as_timeout(timeout), RollCall(group)
        self.rank, self.world_size = group.rank(), group.size()
        self._fallback = Fallback(group, roll, timeout)
        self._connection = Connection(roll, self.rank, max_bytes, timeout)
        self._is_closed, self._number = False, next(_NUMBERS)
        _BY_NUMBER[self._number] = self
        # At exit the driver frees everything, and the peers may be gone.
        weakref.finalize(self, self._connection.close, timeout, together=False).atexit = False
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
        """The sum of x over the ranks, with the same bits on each. `out` may be x."""
        arrays = tensors.describe({"x": x}, {"out": out})
        check_dtype(arrays["x"], (*FLOATS, *INDICES))
        out = _output(arrays, x, out, x.shape)
        _ALL_REDUCE(x, out, self._number)
        return out

    def all_reduce_add_rms_norm_(
        self, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-6, out: Tensor | None = None
    ) -> Tensor:
        """`add_rms_norm_(all_reduce(x), residual, weight)`, as one kernel."""
        arrays = tensors.describe({"x": x, "residual": residual, "weight": weight}, {"out": out})
        _, (eps, _) = plan_rms_norm(arrays, tensors.needs_kernel(x), eps, 0.0)
        tensors.check_rows(x=x, residual=residual, weight=weight, out=out)
        tensors.check_writable(residual=residual)
        out = _output(arrays, x, out, x.shape)
        _ALL_REDUCE_AND_NORM(x, weight, residual, out, eps, self._number)
        return out

    def all_gather(
        self, x: Tensor, *, dim: int = 0, sizes: Sequence[int] | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Every rank's x, joined along `dim` in the ranks' order. `sizes` gives their lengths there, if they differ."""
        arrays = tensors.describe({"x": x}, {"out": out})
        return self._exchange(
            arrays, x, out, rules.plan_all_gather(arrays["x"], dim, sizes, self.rank, self.world_size)
        )

    def all_to_all(
        self, x: Tensor, *, scatter_dim: int, gather_dim: int, sizes: Sequence[int] | None = None,
        sizes_dim: int | None = None, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Cuts x along `scatter_dim`, sends rank r the r-th part, and joins what arrives along `gather_dim`.

        `sizes` gives each rank's part of `sizes_dim`, which is the earlier of the two by default: the tokens of
        `[batch, tokens, heads, head dim]`, in either direction. The other dimension is shared evenly.
        """
        arrays = tensors.describe({"x": x}, {"out": out})
        exchange = rules.plan_all_to_all(
            arrays["x"], scatter_dim, gather_dim, sizes, sizes_dim, self.rank, self.world_size
        )
        return self._exchange(arrays, x, out, exchange)

    def check(self) -> None:
        """Waits for the calls so far, and raises if one has failed."""
        try:
            if self._connection.window:
                torch.cuda.synchronize(self._connection.window.device)
        finally:
            # A failure in a CUDA graph stops the GPU with an assertion, which does not say which peer it was.
            self._raise_failure()

    def close(self) -> None:
        """Frees the buffers, even if it raises as `check` does. Graphs that hold its calls must not run afterwards."""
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

    def _exchange(self, arrays: Arrays, x: Tensor, out: Tensor | None, exchange: plan.Exchange) -> Tensor:
        out = _output(arrays, x, out, exchange.out_shape(self.rank))
        _EXCHANGE(x, out, *exchange[1:], self._number)
        return out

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


def _output(arrays: Arrays, x: Tensor, out: Tensor | None, shape: Sequence[int]) -> Tensor:
    rules.check_out(arrays, shape)
    tensors.check_writable(out=out)
    return x.new_empty(shape) if out is None else out


def _all_reduce(x: Tensor, out: Tensor, number: int) -> None:
    window, fallback = _BY_NUMBER[number]._carriers(x)
    if x.numel() > 0 and not (window and window.all_reduce(x, out)):
        fallback.all_reduce(x, out)


def _all_reduce_and_norm(x: Tensor, weight: Tensor, residual: Tensor, out: Tensor, eps: float, number: int) -> None:
    window, _ = _BY_NUMBER[number]._carriers(x)
    if x.numel() > 0 and not (window and window.all_reduce_add_rms_norm_(x, residual, weight, eps, out)):
        _all_reduce(x, summed := x.new_empty(x.shape), number)
        with torch.no_grad():
            add_rms_norm_(summed, residual, weight, eps=eps, out=out)


def _exchange(
    x: Tensor,
    out: Tensor,
    scatter_dim: int | None,
    gather_dim: int,
    scattered: list[int],
    gathered: list[int],
    number: int,
) -> None:
    window, fallback = _BY_NUMBER[number]._carriers(x)
    exchange = plan.Exchange(tuple(x.shape), scatter_dim, gather_dim, tuple(scattered), tuple(gathered))
    if exchange.largest_piece() > 0 and not (window and window.exchange(x, out, exchange)):
        fallback.exchange(x, out, exchange)


def _define(schema: str, function: Callable[..., None]) -> Callable[..., None]:
    return define_op(f"{schema}, SymInt communicator) -> ()", cpu=function, cuda=function)


_ALL_REDUCE = _define("all_reduce(Tensor x, Tensor(a!) out", _all_reduce)
_ALL_REDUCE_AND_NORM = _define(
    "all_reduce_add_rms_norm(Tensor x, Tensor weight, Tensor(a!) residual, Tensor(b!) out, float eps",
    _all_reduce_and_norm,
)
_EXCHANGE = _define(
    "exchange(Tensor x, Tensor(a!) out, int? scatter_dim, int gather_dim, SymInt[] scattered, SymInt[] gathered",
    _exchange,
)
