"""Activations, plain and gated."""

from collections.abc import Sequence
from typing import Unpack, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.activation.kernels import ACTIVATION
from neve.ops.activation.rules import KINDS, plan_activation
from neve.ops.quant.output import PlainOptions, QuantOptions, RowOperator
from neve.ops.quant.quantized import Quantized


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
    """`f(x)`, or if gated `f(gate) * up`, which has half of x's width.

    Args:
        kind: "silu"; "gelu"; "gelu_tanh"; "gelu_sigmoid", which is `x * sigmoid(1.702 * x)`; or "gpt_oss", which is
            that of the gate times `up + 1`.
        gated: the first half of a row is the gate, and the second `up`.
        interleaved: the even columns are the gate, and the odd ones `up`.
        limit: first clamp the gate from above, and `up` from both sides.
        quant, quant_block, quant_scale: return a `Quantized`, as `quantize` does with this format, block and scale.
    """
    return _ACTIVATION.run((x, None), (), (kind, gated, interleaved, limit), quant, quant_block, quant_scale, out)


def gate_heads(
    x: Tensor, gate_logits: Tensor, *, quant: str | None = None, quant_block: Sequence[int] | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:  # fmt: skip
    """For the peers' interfaces: each head of x `[..., heads * head dim]` times `2 * sigmoid` of its logit."""
    return _GATE_HEADS.run((x, gate_logits), (), (KINDS[0], False, False, None), quant, quant_block, None, out)


def reference(x: Tensor, logits: Tensor | None, kind: int, gated: bool, interleaved: bool, limit: float) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if logits is not None:
        heads: Tensor = x.unflatten(-1, (logits.shape[-1], x.shape[-1] // logits.shape[-1]))
        return (heads * 2 * logits.to(x.dtype).sigmoid()[..., None]).flatten(-2)
    if not gated:
        return _activate(x, KINDS[kind])
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return _activate(gate, KINDS[kind]) * (up + 1 if KINDS[kind] == "gpt_oss" else up)


def _activate(x: Tensor, kind: str) -> Tensor:
    if kind in ("gelu", "gelu_tanh"):
        return F.gelu(x, approximate="none" if kind == "gelu" else "tanh")
    return x * torch.sigmoid(x if kind == "silu" else 1.702 * x)


def _operator(name: str, *required: str) -> RowOperator:
    return RowOperator(
        name,
        ACTIVATION,
        inputs=("x", "gate_logits"),
        required=("x", *required),
        constants="int kind, bool gated, bool interleaved, float limit",
        plan=plan_activation,
        reference=reference,
    )


_ACTIVATION = _operator("activation")
_GATE_HEADS = _operator("gate_heads", "gate_logits")
