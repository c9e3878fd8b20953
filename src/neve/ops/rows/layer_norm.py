"""LayerNorm, alone and after a residual sum."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypedDict, Unpack, overload

from torch import Tensor

from neve.ops.quant.quantized import Quantized
from neve.ops.quant.result import Result, write_result
from neve.ops.rows import output_stage
from neve.ops.rows.kernels import LAYER_NORM
from neve.ops.rows.output_stage import PlainOptions, QuantOptions, beside, delivered, wanted_result
from neve.ops.rows.rms_norm import RmsNorm, add_to_residual, check_norm, normalize
from neve.runtime.arrays import Array
from neve.runtime.checks import FLOATS, Outputs, check_dtype, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows, Updated
from neve.runtime.steps import Steps


class _Options(TypedDict, total=False):
    eps: float
    scale: Tensor | None
    shift: Tensor | None


class _Plain(_Options, PlainOptions): ...


class _Quant(_Options, QuantOptions): ...


@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, **options: Unpack[_Plain]
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, quant: str, **options: Unpack[_Quant]
) -> Quantized: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    quant: str | None = None,
    quant_block: Sequence[int] | None = None,
    quant_scale: float | Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """`((x - mean) / sqrt(variance + eps) * weight + bias) * (1 + scale) + shift` over the last dimension.

    Args:
        x: `[..., width]`.
        weight, bias: `[width]`. They, `scale` and `shift` are fastest in x's dtype or float32.
        eps: is added to the biased variance.
        scale, shift: broadcast to x.
        quant, quant_block, quant_scale, out: as in `rms_norm`.

    Returns:
        The normalised rows, in x's dtype or quantised.

    Raises:
        ValueError, TypeError: if a tensor or an option does not fit x.
        UnsupportedError: on a GPU, for float64 or more than 5 dimensions.
    """
    wanted = wanted_result(quant, quant_block, quant_scale, out)
    return delivered(_NORM(LayerNorm(wanted, x, weight, bias, eps, scale, shift)), wanted, out, x)


@overload
def add_layer_norm_(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None,
    *, gate: Tensor | None = None, **options: Unpack[_Plain],
) -> Tensor: ...  # fmt: skip
@overload
def add_layer_norm_(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None,
    *, gate: Tensor | None = None, quant: str, **options: Unpack[_Quant],
) -> Quantized: ...  # fmt: skip
def add_layer_norm_(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    eps: float = 1e-5,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    quant: str | None = None,
    quant_block: Sequence[int] | None = None,
    quant_scale: float | Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """Adds `x * gate` to `residual` in place, and takes `layer_norm` of that sum as it was before it was rounded.

    Args:
        x, residual, gate: as in `add_rms_norm_`.
        weight, bias, eps, scale, shift, quant, quant_block, quant_scale, out: as in `layer_norm`.

    Returns:
        The normalised sum, in x's dtype or quantised.

    Raises:
        ValueError, TypeError: if a tensor or an option does not fit x.
        UnsupportedError: on a GPU, for float64 or more than 5 dimensions.
    """
    wanted = wanted_result(quant, quant_block, quant_scale, out)
    call = LayerNorm(wanted, x, weight, bias, eps, scale, shift, gate, residual)
    return delivered(_ADD_NORM(call), wanted, out, x)


class LayerNorm(NamedTuple, Generic[A]):
    out: Result[A]
    x: Rows[A]
    weight: Rows[A] | None
    bias: Rows[A] | None
    eps: float
    scale: Rows[A] | None = None
    shift: Rows[A] | None = None
    gate: Rows[A] | None = None
    residual: Updated[A] | None = None


def _check(call: LayerNorm[Array], on_gpu: bool) -> Outputs:
    outputs = check_norm(RmsNorm(**{name: x for name, x in call._asdict().items() if name != "bias"}), on_gpu)
    if call.bias is not None:
        check_dtype(call.bias, FLOATS)
        check_shape(call.bias, call.x.shape[-1:], "the width of x")
    return outputs


def _reference(call: LayerNorm[Tensor]) -> None:
    x = add_to_residual(call.x, call.gate, call.residual)
    x = normalize(x - x.mean(-1, keepdim=True), call.weight, call.eps)
    x = x if call.bias is None else x + call.bias.to(x.dtype)
    x = x if call.scale is None else x * (1 + call.scale.to(x.dtype))
    write_result(call.out, x if call.shift is None else x + call.shift.to(x.dtype))


def _steps(call: LayerNorm[Array], steps: Steps) -> None:
    names = "weight", "bias", "gate", "scale", "shift"
    operands = {name: beside(call.x, getattr(call, name), steps) for name in names}
    output_stage.launch_rows(
        LAYER_NORM, {}, call.out, call.x.shape, steps, call.x, **operands, residual=call.residual, eps=call.eps
    )


def _operator(name: str, *required: str) -> Operator[LayerNorm[Tensor]]:
    return Operator(
        name, LayerNorm, check=_check, reference=_reference, steps=_steps, names=output_stage.RESULT_NAMES,
        required=required, in_place=lambda call: (call.x, call.out.data),
    )  # fmt: skip


_NORM = _operator("layer_norm")
_ADD_NORM = _operator("add_layer_norm", "residual")
