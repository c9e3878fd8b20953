"""A diffusion block's residual sum, where no norm can take it."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.extras.kernels import GATED_SUM
from neve.ops.rows.output_stage import beside
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import FLOATS, Outputs, check_dtype, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows
from neve.runtime.row_checks import check_broadcast, check_float_rows
from neve.runtime.steps import Steps


def gated_sum(x: Tensor, residual: Tensor, gate: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`residual + x * gate`, rounded once. The gate broadcasts to x, and `out` may be x."""
    result: Tensor = _OPERATOR(GatedSum(x, residual, gate, out))[0]
    return result


class GatedSum(NamedTuple, Generic[A]):
    x: Rows[A]
    residual: Rows[A]
    gate: Rows[A] | None
    out: Output[A]


def _check(call: GatedSum[Array], on_gpu: bool) -> Outputs:
    x = call.x
    check_float_rows(x, on_gpu)
    check_dtype(call.residual, [x.dtype])
    check_shape(call.residual, x.shape, "that of x")
    if call.gate is not None:
        check_dtype(call.gate, FLOATS)
        check_broadcast(call.gate, x, (x.shape[-1],))
    return {"out": Allocation(x.shape, x.dtype)}


def _reference(call: GatedSum[Tensor]) -> None:
    x = call.x.to(torch.promote_types(call.x.dtype, torch.float32))
    call.out.copy_(call.residual + (x if call.gate is None else x * call.gate.to(x.dtype)))


def _steps(call: GatedSum[Array], steps: Steps) -> None:
    steps.launch(GATED_SUM, {"dtype": call.x.dtype}, **call._replace(gate=beside(call.x, call.gate, steps))._asdict())


_OPERATOR = Operator(
    "gated_sum", GatedSum, check=_check, reference=_reference, steps=_steps, in_place=lambda call: (call.x, call.out)
)
