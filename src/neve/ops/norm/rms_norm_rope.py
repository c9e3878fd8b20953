"""RMSNorm and a rotary embedding in one pass, as video models have them."""

from collections.abc import Sequence
from typing import Unpack, overload

import torch
from torch import Tensor

from neve.ops.norm.kernels import RMS_NORM_ROPE
from neve.ops.norm.rms_norm import reference as norm_reference
from neve.ops.norm.rules import plan_rms_norm_rope
from neve.ops.quant.output import PlainOptions, QuantOptions, RowOperator
from neve.ops.quant.quantized import Quantized
from neve.ops.rope.reference import rotate


@overload
def rms_norm_rope(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor,
    *, eps: float = 1e-6, interleaved: bool = False, **options: Unpack[PlainOptions],
) -> Tensor: ...  # fmt: skip
@overload
def rms_norm_rope(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor,
    *, eps: float = 1e-6, interleaved: bool = False, quant: str, **options: Unpack[QuantOptions],
) -> Quantized: ...  # fmt: skip
def rms_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    eps: float = 1e-6,
    interleaved: bool = False,
    quant: str | None = None,
    quant_block: Sequence[int] | None = None,
    quant_scale: float | Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """`rms_norm` over a whole row of heads, and then the rotation of each head.

    Args:
        x: `[..., heads * head dim]`.
        cos, sin: `[..., heads or 1, head dim / 2]`, with one dimension more than x. If `interleaved` they may
            instead be shaped like x, with a value for each element.
        interleaved: pair adjacent columns, not the two halves of a head.
    """
    return _OPERATOR.run((x, weight, cos, sin), (), (eps, interleaved), quant, quant_block, quant_scale, out)


def reference(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float = 1e-6, interleaved: bool = False
) -> Tensor:
    x = norm_reference(x, weight, eps=eps)
    if cos.dim() == x.dim():
        return x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * sin
    head_dim = 2 * cos.shape[-1]
    return rotate(x.unflatten(-1, (x.shape[-1] // head_dim, head_dim)), cos, sin, interleaved).flatten(-2)


_OPERATOR = RowOperator(
    "rms_norm_rope",
    RMS_NORM_ROPE,
    inputs=("x", "weight", "cos", "sin"),
    required=("x", "cos", "sin"),
    constants="float eps, bool interleaved",
    plan=plan_rms_norm_rope,
    reference=reference,
)
