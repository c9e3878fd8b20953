"""The collectives as operators. Which kernel or back end carries a call is its communicator's choice, as it runs."""

import weakref
from typing import Generic, NamedTuple, Protocol

from torch import Tensor

from neve.ops.comm.fallback import Fallback
from neve.ops.comm.messages import Exchange
from neve.ops.comm.window import Window
from neve.ops.quant.result import Result
from neve.ops.rows.rms_norm import RmsNorm, add_rms_norm_, check_norm
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import FLOATS, INDICES, Outputs, check_dtype
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows, Strided, StridedOutput, Updated


class Carriers(Protocol):
    def _carriers(self, x: Tensor) -> tuple[Window | None, Fallback]: ...


COMMUNICATORS: "weakref.WeakValueDictionary[int, Carriers]" = weakref.WeakValueDictionary()
"""An op takes no objects, so it finds its communicator by number."""


class AllReduce(NamedTuple, Generic[A]):
    x: Strided[A]
    out: StridedOutput[A]
    communicator: int


class AllReduceAndNorm(NamedTuple, Generic[A]):
    x: Rows[A]
    residual: Updated[A]
    weight: Rows[A]
    out: Output[A]
    eps: float
    communicator: int


class ExchangeCall(NamedTuple, Generic[A]):
    """An all-gather or an all-to-all, with the fields of `Exchange`."""

    x: Strided[A]
    out: StridedOutput[A]
    scatter_dim: int | None
    gather_dim: int
    scattered: tuple[int, ...]
    gathered: tuple[int, ...]
    rank: int
    communicator: int


def check_all_reduce(call: AllReduce[Array], on_gpu: bool) -> Outputs:
    check_dtype(call.x, (*FLOATS, *INDICES))
    return {"out": Allocation(call.x.shape, call.x.dtype)}


def _all_reduce(call: AllReduce[Tensor]) -> None:
    window, fallback = COMMUNICATORS[call.communicator]._carriers(call.x)
    if call.x.numel() > 0 and not (window and window.all_reduce(call.x, call.out)):
        fallback.all_reduce(call.x, call.out)


def _check_norm(call: AllReduceAndNorm[Array], on_gpu: bool) -> Outputs:
    norm = RmsNorm(Result(), call.x, call.weight, call.eps, residual=call.residual)
    return {"out": check_norm(norm, on_gpu)["out.data"]}


def _all_reduce_and_norm(call: AllReduceAndNorm[Tensor]) -> None:
    x, residual, weight, out, eps, number = call
    window, _ = COMMUNICATORS[number]._carriers(x)
    if x.numel() > 0 and not (window and window.all_reduce_add_rms_norm_(x, residual, weight, eps, out)):
        _all_reduce(AllReduce(x, summed := x.new_empty(x.shape), number))
        add_rms_norm_(summed, residual, weight, eps=eps, out=out)


def _exchange_of(call: ExchangeCall[Tensor] | ExchangeCall[Array]) -> Exchange:
    return Exchange(tuple(call.x.shape), call.scatter_dim, call.gather_dim, call.scattered, call.gathered)


def _check_exchange(call: ExchangeCall[Array], on_gpu: bool) -> Outputs:
    return {"out": Allocation(_exchange_of(call).out_shape(call.rank), call.x.dtype)}


def _exchange(call: ExchangeCall[Tensor]) -> None:
    (window, fallback), exchange = COMMUNICATORS[call.communicator]._carriers(call.x), _exchange_of(call)
    if exchange.largest_piece() > 0 and not (window and window.exchange(call.x, call.out, exchange)):
        fallback.exchange(call.x, call.out, exchange)


def _in_place(call: AllReduce[Array] | AllReduceAndNorm[Array]) -> tuple[Array, Array]:
    return call.x, call.out


ALL_REDUCE = Operator(
    "all_reduce", AllReduce, check=check_all_reduce, reference=_all_reduce, steps=None, in_place=_in_place
)
ALL_REDUCE_AND_NORM = Operator(
    "all_reduce_add_rms_norm", AllReduceAndNorm, check=_check_norm, reference=_all_reduce_and_norm, steps=None,
    in_place=_in_place,
)  # fmt: skip
EXCHANGE = Operator("exchange", ExchangeCall, check=_check_exchange, reference=_exchange, steps=None)
