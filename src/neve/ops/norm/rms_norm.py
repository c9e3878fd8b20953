"""RMSNorm, alone and after a residual sum."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor

from neve.ops.norm.kernels import RMS_NORM
from neve.ops.norm.rules import plan_rms_norm
from neve.ops.quant.output import PlainOptions, QuantOptions, RowOperator
from neve.ops.quant.quantized import Quantized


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
        weight: `[width]`. It, `scale` and `shift` are in x's dtype or float32.
        weight_offset: 1 for Gemma.
        scale, shift: broadcast to x.
        quant, quant_block, quant_scale: return a `Quantized`, as `quantize` does with this format, block and scale.
        out: where to write; it may be x.
    """
    return _NORM.run(
        (x, weight, None, scale, shift), (None,), (eps, weight_offset),
        quant, quant_block, quant_scale, out,
    )  # fmt: skip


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
    """Adds `x * gate` to `residual`, and returns `rms_norm` of that sum before it was rounded. `gate` broadcasts."""
    return _ADD_NORM.run(
        (x, weight, gate, scale, shift), (residual,), (eps, weight_offset),
        quant, quant_block, quant_scale, out,
    )  # fmt: skip


def reference(
    x: Tensor, weight: Tensor | None = None, gate: Tensor | None = None, scale: Tensor | None = None,
    shift: Tensor | None = None, residual: Tensor | None = None, eps: float = 1e-6, weight_offset: float = 0.0,
) -> Tensor:  # fmt: skip
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if residual is not None:
        x = residual + (x if gate is None else x * gate)
        residual.copy_(x)
    mean = x.square().mean(-1, keepdim=True) + eps
    x = x * mean.rsqrt().masked_fill(mean == 0, 0)
    if weight is not None:
        x = x * (weight.to(x.dtype) + weight_offset)
    if scale is not None:
        x = x * (1 + scale.to(x.dtype))
    return x if shift is None else x + shift


def _variant(x: Tensor, weight: Tensor | None, gate: Any, scale: Any, shift: Any, residual: Any) -> dict[str, int]:
    is_wide = any(own is not None and own.dtype != x.dtype for own in (weight, residual))
    return {"extras": int(is_wide or any(own is not None for own in (gate, scale, shift)))}


def _operator(name: str, *required: str) -> RowOperator:
    return RowOperator(
        name,
        RMS_NORM,
        inputs=("x", "weight", "gate", "scale", "shift"),
        updated=("residual",),
        required=("x", *required),
        constants="float eps, float weight_offset",
        plan=plan_rms_norm,
        reference=reference,
        variant=_variant,
    )


_NORM = _operator("rms_norm")
_ADD_NORM = _operator("add_rms_norm", "residual")
