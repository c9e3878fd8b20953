"""RMSNorm, alone and after a residual sum."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from neve.ops.quant.quantized import Quantized
from neve.ops.quant.result import Result, write_result
from neve.ops.rows import output_stage
from neve.ops.rows.kernels import RMS_NORM
from neve.ops.rows.output_stage import PlainOptions, QuantOptions, beside, delivered, wanted_result
from neve.runtime.arrays import Array
from neve.runtime.checks import FLOATS, Outputs, as_float, check_dtype, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows, Updated
from neve.runtime.row_checks import check_broadcast, check_float_rows
from neve.runtime.steps import Steps


class _Options(TypedDict, total=False):
    eps: float
    weight_offset: float
    scale: Tensor | None
    shift: Tensor | None


class _Plain(_Options, PlainOptions): ...


class _Quant(_Options, QuantOptions): ...


@overload
def rms_norm(x: Tensor, weight: Tensor | None = None, **options: Unpack[_Plain]) -> Tensor: ...
@overload
def rms_norm(x: Tensor, weight: Tensor | None = None, *, quant: str, **options: Unpack[_Quant]) -> Quantized: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    quant: str | None = None,
    quant_block: Sequence[int] | None = None,
    quant_scale: float | Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + weight_offset) * (1 + scale) + shift` over the last dimension.

    Args:
        x: `[..., width]`.
        weight: `[width]`. It, `scale` and `shift` are fastest in x's dtype or float32.
        eps: is added to the mean square.
        weight_offset: 1 for Gemma.
        scale, shift: broadcast to x.
        quant, quant_block, quant_scale: return a `Quantized`, as `quantize` does with this format, block and scale.
        out: where to write; it may be x.

    Returns:
        The normalised rows, in x's dtype or quantised.

    Raises:
        ValueError, TypeError: if a tensor or an option does not fit x.
        UnsupportedError: on a GPU, for float64 or more than 5 dimensions.
    """
    wanted = wanted_result(quant, quant_block, quant_scale, out)
    return delivered(_NORM(RmsNorm(wanted, x, weight, eps, weight_offset, scale, shift)), wanted, out, x)


@overload
def add_rms_norm_(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, *, gate: Tensor | None = None, **options: Unpack[_Plain]
) -> Tensor: ...
@overload
def add_rms_norm_(
    x: Tensor, residual: Tensor, weight: Tensor | None = None,
    *, gate: Tensor | None = None, quant: str, **options: Unpack[_Quant],
) -> Quantized: ...  # fmt: skip
def add_rms_norm_(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    quant: str | None = None,
    quant_block: Sequence[int] | None = None,
    quant_scale: float | Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """Adds `x * gate` to `residual` in place, and normalises that sum as it was before it was rounded.

    Args:
        x: `[..., width]`.
        residual: shaped like x, in its dtype or float32.
        gate: broadcasts to x; None is 1.
        weight, eps, weight_offset, scale, shift: the norm's, as in `rms_norm`.
        quant, quant_block, quant_scale: return a `Quantized`, as `quantize` does with this format, block and scale.
        out: where to write; it may be x.

    Returns:
        The normalised sum, in x's dtype or quantised.

    Raises:
        ValueError, TypeError: if a tensor or an option does not fit x.
        UnsupportedError: on a GPU, for float64 or more than 5 dimensions.
    """
    wanted = wanted_result(quant, quant_block, quant_scale, out)
    call = RmsNorm(wanted, x, weight, eps, weight_offset, scale, shift, gate, residual)
    return delivered(_ADD_NORM(call), wanted, out, x)


class RmsNorm(NamedTuple, Generic[A]):
    out: Result[A]
    x: Rows[A]
    weight: Rows[A] | None
    eps: float
    weight_offset: float = 0.0
    scale: Rows[A] | None = None
    shift: Rows[A] | None = None
    gate: Rows[A] | None = None
    residual: Updated[A] | None = None


def check_norm(call: RmsNorm[Array], on_gpu: bool) -> Outputs:
    x = call.x
    check_float_rows(x, on_gpu)
    for operand in (call.gate, call.scale, call.shift):
        if operand is not None:
            check_dtype(operand, FLOATS)
            check_broadcast(operand, x, (x.shape[-1],))
    if call.weight is not None:
        check_dtype(call.weight, FLOATS)
        check_shape(call.weight, x.shape[-1:], "the width of x")
    elif call.weight_offset != 0:
        raise ValueError("weight_offset is added to weight, which is None")
    if call.residual is not None:
        check_dtype(call.residual, list(dict.fromkeys([x.dtype, "float32"])))
        check_shape(call.residual, x.shape, "that of x")
    as_float("eps", call.eps, low=0)
    return output_stage.check_output(call.out, x.shape, x, on_gpu)


def normalize(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """The reference's result before it is rounded."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = x.square().mean(-1, keepdim=True) + eps
    x = x * mean.rsqrt().masked_fill(mean == 0, 0)
    if weight is not None:
        x = x * (weight.to(x.dtype) + weight_offset)
    if scale is not None:
        x = x * (1 + scale.to(x.dtype))
    return x if shift is None else x + shift.to(x.dtype)


def add_to_residual(x: Tensor, gate: Tensor | None, residual: Tensor | None) -> Tensor:
    """The reference's rows for a norm, before they are rounded."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if residual is not None:
        x = residual + (x if gate is None else x * gate.to(x.dtype))
        residual.copy_(x)
    return x


def _reference(call: RmsNorm[Tensor]) -> None:
    x = add_to_residual(call.x, call.gate, call.residual)
    write_result(call.out, normalize(x, call.weight, call.eps, call.weight_offset, call.scale, call.shift))


def launch_rms_norm(call: RmsNorm[Array], steps: Steps) -> None:
    x = call.x
    weight, gate, scale, shift = (beside(x, y, steps) for y in (call.weight, call.gate, call.scale, call.shift))
    has_float32 = any(y is not None and y.dtype != x.dtype for y in (weight, call.residual))
    output_stage.launch_rows(
        RMS_NORM, {"extras": int(has_float32 or any((gate, scale, shift)))}, call.out, x.shape, steps, x,
        weight=weight, gate=gate, scale=scale, shift=shift, residual=call.residual, eps=call.eps,
        weight_offset=call.weight_offset,
    )  # fmt: skip


def _operator(name: str, *required: str) -> Operator[RmsNorm[Tensor]]:
    return Operator(
        name, RmsNorm, check=check_norm, reference=_reference, steps=launch_rms_norm, names=output_stage.RESULT_NAMES,
        required=required, in_place=lambda call: (call.x, call.out.data),
    )  # fmt: skip


_NORM = _operator("rms_norm")
_ADD_NORM = _operator("add_rms_norm", "residual")
