"""Gates each head of attention's output, as LTX does."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.quant.quantized import Quantized
from neve.ops.quant.result import Result, write_result
from neve.ops.rows import output_stage
from neve.ops.rows.kernels import ACTIVATION
from neve.runtime.arrays import Array
from neve.runtime.checks import FLOATS, Outputs, check_dtype
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows
from neve.runtime.row_checks import check_broadcast, check_float_rows, check_row_shape
from neve.runtime.steps import Steps


def gate_heads(
    x: Tensor,
    gate_logits: Tensor,
    *,
    quant: str | None = None,
    quant_block: Sequence[int] | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """Each head of x `[..., heads * head dim]` times `2 * sigmoid` of its logit."""
    wanted = output_stage.wanted_result(quant, quant_block, None, out)
    return output_stage.delivered(_OPERATOR(GateHeads(wanted, x, gate_logits)), wanted, out, x)


class GateHeads(NamedTuple, Generic[A]):
    out: Result[A]
    x: Rows[A]
    gate_logits: Rows[A]


def _check(call: GateHeads[Array], on_gpu: bool) -> Outputs:
    x, logits = call.x, call.gate_logits
    check_float_rows(x, on_gpu)
    check_dtype(logits, FLOATS)
    check_row_shape(logits.name, logits.shape, False)
    if x.shape[-1] % logits.shape[-1] != 0:
        raise ValueError(f"the {logits.shape[-1]} heads of gate_logits must divide the width of x, {x.shape[-1]}")
    check_broadcast(logits, x, (logits.shape[-1],))
    return output_stage.check_output(call.out, x.shape, x, on_gpu)


def gated_heads(x: Tensor, logits: Tensor) -> Tensor:
    """The reference's result before it is rounded."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    heads: Tensor = x.unflatten(-1, (logits.shape[-1], x.shape[-1] // logits.shape[-1]))
    return (heads * 2 * logits.to(x.dtype).sigmoid()[..., None]).flatten(-2)


def _reference(call: GateHeads[Tensor]) -> None:
    write_result(call.out, gated_heads(call.x, call.gate_logits))


def _steps(call: GateHeads[Array], steps: Steps) -> None:
    output_stage.launch_rows(
        ACTIVATION, {}, call.out, call.x.shape, steps, call.x,
        head_logits=output_stage.beside(call.x, call.gate_logits, steps), kind=0, gated=False, interleaved=False,
        limit=0.0,
    )  # fmt: skip


_OPERATOR = Operator(
    "gate_heads", GateHeads, check=_check, reference=_reference, steps=_steps, names=output_stage.RESULT_NAMES
)
