"""Activations, plain and gated."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Unpack, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.quant.quantized import Quantized
from neve.ops.quant.result import Result, write_result
from neve.ops.rows import output_stage
from neve.ops.rows.kernels import ACTIVATION
from neve.ops.rows.output_stage import PlainOptions, QuantOptions, delivered, wanted_result
from neve.runtime.arrays import Array
from neve.runtime.checks import SMALLEST_NORMAL, Outputs, as_choice, as_float
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows
from neve.runtime.row_checks import check_float_rows
from neve.runtime.steps import Steps

# In the order of `Activation` in neve/activation.cuh, which a test compares.
KINDS = ("silu", "gelu", "gelu_tanh", "gelu_sigmoid", "gpt_oss", "relu2")


@overload
def activation(
    x: Tensor, kind: str,
    *, gated: bool = False, interleaved: bool = False, limit: float | None = None, **options: Unpack[PlainOptions],
) -> Tensor: ...  # fmt: skip
@overload
def activation(
    x: Tensor, kind: str,
    *, gated: bool = False, interleaved: bool = False, limit: float | None = None, quant: str,
    **options: Unpack[QuantOptions],
) -> Quantized: ...  # fmt: skip
def activation(
    x: Tensor,
    kind: str,
    *,
    gated: bool = False,
    interleaved: bool = False,
    limit: float | None = None,
    quant: str | None = None,
    quant_block: Sequence[int] | None = None,
    quant_scale: float | Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """`f(x)`, or if gated `f(gate) * up`, which has half of x's width: SwiGLU, GeGLU and their kin.

    Args:
        x: `[..., width]`.
        kind: "silu"; "gelu"; "gelu_tanh"; "gelu_sigmoid", which is `x * sigmoid(1.702 * x)`; "gpt_oss", which is
            that of the gate times `up + 1`; or "relu2", the square of a ReLU.
        gated: the first half of a row is the gate, and the second `up`.
        interleaved: the even columns are the gate, and the odd ones `up`.
        limit: first clamp the gate from above, and `up` from both sides.
        quant, quant_block, quant_scale: return a `Quantized`, as `quantize` does with this format, block and scale.
        out: where to write.

    Returns:
        The activations, in x's dtype or quantised.

    Raises:
        ValueError, TypeError: if a tensor or an option does not fit x.
        UnsupportedError: on a GPU, for float64 or more than 5 dimensions.
    """
    wanted = wanted_result(quant, quant_block, quant_scale, out)
    return delivered(_OPERATOR(Activation(wanted, x, kind, gated, interleaved, limit)), wanted, out, x)


class Activation(NamedTuple, Generic[A]):
    out: Result[A]
    x: Rows[A]
    kind: str
    gated: bool
    interleaved: bool
    limit: float | None


def check_options(name: str, kind: str, gated: bool, interleaved: bool, limit: float | None) -> None:
    """`name` is what the caller knows the kind by."""
    as_choice(name, kind, KINDS)
    if not gated and (interleaved or limit is not None or kind == "gpt_oss"):
        raise ValueError("interleaved, limit and the kind 'gpt_oss' need gated=True")
    if limit is not None:
        as_float("limit", limit, low=SMALLEST_NORMAL)


def _result_shape(call: Activation[Array]) -> tuple[int, ...]:
    return (*call.x.shape[:-1], call.x.shape[-1] // 2) if call.gated else call.x.shape


def _check(call: Activation[Array], on_gpu: bool) -> Outputs:
    check_float_rows(call.x, on_gpu)
    check_options("kind", call.kind, call.gated, call.interleaved, call.limit)
    if call.gated and call.x.shape[-1] % 2 != 0:
        raise ValueError(f"gated, the width of x must be even, not {call.x.shape[-1]}")
    return output_stage.check_output(call.out, _result_shape(call), call.x, on_gpu)


def activate(x: Tensor, kind: str, gated: bool, interleaved: bool, limit: float | None) -> Tensor:
    """The reference's result before it is rounded."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if not gated:
        return _apply(x, kind)
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return _apply(gate, kind) * (up + 1 if kind == "gpt_oss" else up)


def _apply(x: Tensor, kind: str) -> Tensor:
    if kind == "relu2":
        return x.relu().square()
    if kind in ("gelu", "gelu_tanh"):
        return F.gelu(x, approximate="none" if kind == "gelu" else "tanh")
    return x * torch.sigmoid(x if kind == "silu" else 1.702 * x)


def _reference(call: Activation[Tensor]) -> None:
    write_result(call.out, activate(call.x, call.kind, call.gated, call.interleaved, call.limit))


def launch_activation(call: Activation[Array], steps: Steps) -> None:
    output_stage.launch_rows(
        ACTIVATION, {}, call.out, _result_shape(call), steps, call.x, head_logits=None, kind=KINDS.index(call.kind),
        gated=call.gated, interleaved=call.interleaved, limit=call.limit or 0.0,
    )  # fmt: skip


_OPERATOR = Operator(
    "activation", Activation, check=_check, reference=_reference, steps=launch_activation,
    names=output_stage.RESULT_NAMES, in_place=lambda call: (call.x, call.out.data),
)  # fmt: skip
