"""RMSNorm and a rotary embedding in one pass, as video models have them."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Unpack, overload

import torch
from torch import Tensor

from neve.ops.quant.quantized import Quantized
from neve.ops.quant.result import Result, write_result
from neve.ops.rows import output_stage
from neve.ops.rows.kernels import RMS_NORM_ROPE
from neve.ops.rows.output_stage import PlainOptions, QuantOptions, beside, delivered, wanted_result
from neve.ops.rows.rms_norm import RmsNorm, check_norm, normalize
from neve.ops.rows.rotation import rotate
from neve.runtime.arrays import Array
from neve.runtime.checks import FLOATS, Outputs, check_dtype, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows
from neve.runtime.row_checks import check_broadcast
from neve.runtime.steps import Steps

# The kernel reads a wider row twice, so it cannot write one over itself.
_WIDEST_IN_PLACE = 8192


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
        weight: `[heads * head dim]`, or None.
        cos, sin: `[..., heads or 1, head dim / 2]`, with one dimension more than x. If `interleaved` they may
            instead be shaped like x, with a value for each element.
        eps: is added to the mean square.
        interleaved: pair adjacent columns, not the two halves of a head.
        quant, quant_block, quant_scale: return a `Quantized`, as `quantize` does with this format, block and scale.
        out: where to write; it may be x.

    Returns:
        The normalised and rotated rows, in x's dtype or quantised.

    Raises:
        ValueError, TypeError: if a tensor or an option does not fit x.
        UnsupportedError: on a GPU, for float64 or more than 5 dimensions.
    """
    wanted = wanted_result(quant, quant_block, quant_scale, out)
    return delivered(_OPERATOR(RmsNormRope(wanted, x, weight, cos, sin, eps, interleaved)), wanted, out, x)


class RmsNormRope(NamedTuple, Generic[A]):
    out: Result[A]
    x: Rows[A]
    weight: Rows[A] | None
    cos: Rows[A]
    sin: Rows[A]
    eps: float
    interleaved: bool


def _check(call: RmsNormRope[Array], on_gpu: bool) -> Outputs:
    outputs = check_norm(RmsNorm(call.out, call.x, call.weight, call.eps), on_gpu)
    x, cos, width = call.x, call.cos, call.x.shape[-1]
    check_dtype(cos, FLOATS)
    if cos.ndim == x.ndim and call.interleaved and width % 2 == 0:
        check_broadcast(cos, x, (width,))
    elif cos.ndim == x.ndim + 1 and cos.shape[-1] > 0 and width % (2 * cos.shape[-1]) == 0:
        heads = 1 if cos.shape[-2] == 1 else width // (2 * cos.shape[-1])
        check_broadcast(cos, x, (heads, cos.shape[-1]))
    else:
        raise ValueError(
            f"for x of shape {list(x.shape)}, cos must be [{'*, ' * (x.ndim - 1)}heads or 1, head dim / 2], "
            f"or if interleaved have x's rank and even width; its shape is {list(cos.shape)}"
        )
    check_dtype(call.sin, [cos.dtype])
    check_shape(call.sin, cos.shape, "that of cos")
    return outputs


def normalize_and_rotate(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float = 1e-6, interleaved: bool = False
) -> Tensor:
    """The reference's result before it is rounded."""
    x = normalize(x, weight, eps)
    if cos.dim() == x.dim():
        return x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * sin
    head_dim = 2 * cos.shape[-1]
    return rotate(x.unflatten(-1, (x.shape[-1] // head_dim, head_dim)), cos, sin, interleaved).flatten(-2)


def _reference(call: RmsNormRope[Tensor]) -> None:
    write_result(call.out, normalize_and_rotate(call.x, call.weight, call.cos, call.sin, call.eps, call.interleaved))


def _steps(call: RmsNormRope[Array], steps: Steps) -> None:
    weight, cos, sin = (beside(call.x, operand, steps) for operand in (call.weight, call.cos, call.sin))
    output_stage.launch_rows(
        RMS_NORM_ROPE, {}, call.out, call.x.shape, steps, call.x,
        weight=weight, cos=cos, sin=sin, eps=call.eps, interleaved=call.interleaved,
    )  # fmt: skip


_OPERATOR = Operator(
    "rms_norm_rope", RmsNormRope, check=_check, reference=_reference, steps=_steps, names=output_stage.RESULT_NAMES,
    in_place=lambda call: (call.x, call.out.data) if call.x.shape[-1] <= _WIDEST_IN_PLACE else None,
)  # fmt: skip
