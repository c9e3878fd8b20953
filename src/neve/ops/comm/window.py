"""Runs the collectives' kernels for one rank, given where every rank's window is mapped."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from neve.build.own import SERVED_FLOATS
from neve.ops.comm import messages, peer_memory
from neve.ops.comm.kernels import ALL_REDUCE, EXCHANGE
from neve.ops.comm.roll_call import name_ranks
from neve.runtime.exports import in_order, load_launcher
from neve.runtime.tensors import DTYPE_NAMES, find_gpu

_TIMEOUT, _MISMATCH = 1, 2


def load_kernels() -> list[Any]:
    gpu = find_gpu(torch.device("cuda", torch.cuda.current_device()))
    return [load_launcher(kernel, gpu) for kernel in (ALL_REDUCE, EXCHANGE)]


class Window:
    """It works on the current device. Each method returns whether the kernels carry the message, alike on all ranks."""

    def __init__(self, addresses: Sequence[int], rank: int, max_bytes: int, timeout: float) -> None:
        self.max_bytes, self.timeout = max_bytes, timeout
        self._rank, self._ranks, self._own = rank, len(addresses), addresses[rank]
        self._all_reduce, self._exchange = load_kernels()
        state = torch.zeros(messages.STATE_WORDS, dtype=torch.int64, device="cuda")
        failures = torch.zeros(len(addresses), dtype=torch.int32, device="cpu", pin_memory=True)
        self.device, self._failures = state.device, failures
        self._shared_arguments = {
            "state": state, "addresses": torch.tensor(addresses, device="cpu"), "failures": failures, "rank": rank,
            "inbox_bytes": messages.inbox_bytes(max_bytes),
        }  # fmt: skip
        torch.cuda.current_stream().synchronize()

    def raise_failure(self) -> None:
        """Raises the failure of a call that has already run, if there is one."""
        if not any(failures := self._failures.tolist()):
            return
        if others := [rank for rank, failure in enumerate(failures) if failure == _MISMATCH]:
            raise RuntimeError(f"{name_ranks(others)} made another call than rank {self._rank}, or one of another size")
        missing = [rank for rank, failure in enumerate(failures) if failure == _TIMEOUT]
        raise TimeoutError(f"{name_ranks(missing)} did not join a collective within {self.timeout:g} s")

    def retire(self) -> None:
        """Waits for the calls, and leaves no flag that a later window in the same memory could take for its own."""
        with torch.cuda.device(self.device):
            peer_memory.clear(self._own, messages.FLAG_BYTES)

    def all_reduce(self, x: Tensor, out: Tensor) -> bool:
        size = x.nbytes + -x.nbytes % messages.RUN_BYTES
        if not (reduction := self._plan(x, size, None)):
            return False
        if _in_runs(x) and _in_runs(out):
            self._reduce(x, None, None, out, reduction, 0.0)
        else:
            padded = x.new_zeros(size // x.itemsize)
            padded_x = padded[: x.numel()].view(x.shape).copy_(x)
            self._reduce(padded, None, None, padded, reduction, 0.0)
            out.copy_(padded_x)
        return True

    def all_reduce_add_rms_norm_(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> bool:
        row = x.shape[-1] * x.itemsize
        fuses = row % messages.RUN_BYTES == 0 and residual.dtype == x.dtype
        if not fuses or not (reduction := self._plan(x, x.nbytes, row)):
            return False
        given = x, weight if weight.dtype == x.dtype else weight.float(), residual, out
        x, weight, *written = (
            tensor if _in_runs(tensor) else tensor.clone(memory_format=torch.contiguous_format) for tensor in given
        )
        self._reduce(x, weight, written[0], written[1], reduction, eps)
        for wanted, tensor in zip((residual, out), written, strict=True):
            if tensor is not wanted:
                wanted.copy_(tensor)
        return True

    def exchange(self, x: Tensor, out: Tensor, exchange: messages.Exchange) -> bool:
        if exchange.largest_piece() * x.itemsize * self._ranks > self.max_bytes:
            return False
        pieces, digest, chunk, blocks = _plan_exchange(exchange, self._rank, x.dtype)
        written = out if out.is_contiguous() else out.new_empty(out.shape)
        arguments = {"x": x.contiguous(), "out": written, "pieces": pieces, "chunk": chunk, "blocks": blocks}
        self._exchange(*in_order(EXCHANGE, self._with_shared(arguments, digest)))
        if written is not out:
            out.copy_(written)
        return True

    def _plan(self, x: Tensor, size: int, row: int | None) -> messages.Reduction | None:
        return (
            messages.plan_reduction(size, row, self._ranks, self.max_bytes)
            if DTYPE_NAMES[x.dtype] in SERVED_FLOATS
            else None
        )

    def _reduce(
        self,
        x: Tensor,
        weight: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
        reduction: messages.Reduction,
        eps: float,
    ) -> None:
        digest = messages.digest(x.dtype, x.numel(), reduction, residual is None)
        arguments = {"x": x, "weight": weight, "residual": residual, "out": out, "eps": eps, **reduction._asdict()}
        self._all_reduce(*in_order(ALL_REDUCE, self._with_shared(arguments, digest)))

    def _with_shared(self, arguments: dict[str, Any], digest: int) -> dict[str, Any]:
        return {**arguments, **self._shared_arguments, "digest": digest, "timeout": self.timeout}


def _in_runs(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and (tensor.data_ptr() | tensor.nbytes) % messages.RUN_BYTES == 0


@functools.lru_cache(maxsize=256)
def _plan_exchange(exchange: messages.Exchange, rank: int, dtype: torch.dtype) -> tuple[Tensor, int, int, int]:
    return (
        torch.tensor(exchange.pieces(rank, dtype.itemsize), device="cpu"),
        messages.digest(dtype, exchange.piece_shape(0, 0), *exchange[1:]),
        *messages.plan_exchange(exchange.largest_piece() * dtype.itemsize),
    )
