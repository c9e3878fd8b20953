"""The gated norm that comes after a recurrent layer."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from neve.ops.quant import formats
from neve.ops.quant.quantized import Quantized
from neve.ops.quant.result import Result, quantize_into, write_result
from neve.ops.recurrent.kernels import GATED_RMS_NORM
from neve.ops.rows import output_stage
from neve.ops.rows.output_stage import PlainOptions, QuantOptions, beside, delivered, wanted_result
from neve.ops.rows.rms_norm import normalize as normalized
from neve.runtime.arrays import Array
from neve.runtime.checks import FLOATS, Outputs, as_choice, as_float, as_positive, check_dtype, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows
from neve.runtime.row_checks import check_float_rows, check_row_shape
from neve.runtime.steps import Steps


class _Options(TypedDict, total=False):
    kind: str
    gate_first: bool
    group_size: int | None
    normalize: bool
    eps: float
    weight_offset: float


class _Plain(_Options, PlainOptions): ...


class _Quant(_Options, QuantOptions): ...


@overload
def gated_rms_norm(x: Tensor, z: Tensor, weight: Tensor | None = None, **options: Unpack[_Plain]) -> Tensor: ...
@overload
def gated_rms_norm(
    x: Tensor, z: Tensor, weight: Tensor | None = None, *, quant: str, **options: Unpack[_Quant]
) -> Quantized: ...
def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor | None = None,
    *,
    kind: str = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
    normalize: bool = True,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    quant: str | None = None,
    quant_block: Sequence[int] | None = None,
    quant_scale: float | Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """`rms_norm(x, weight) * f(z)`, or with `gate_first` `rms_norm(x * f(z), weight)`.

    Args:
        x: `[..., width]`.
        z: shaped like x, or `[..., width / group_size, group_size]` if its groups lie apart.
        weight: `[width]`, or `[group_size]` for all groups alike.
        kind: f, which is "silu" or "sigmoid".
        gate_first: as in Mamba-2.
        group_size: so many adjacent columns are normalised together, such as a head's. None is the whole row.
        normalize: False leaves the division out, for the gate of an attention's result.
        eps, weight_offset, quant, quant_block, quant_scale: as in `rms_norm`.
        out: where to write; it may be x.

    Returns:
        The gated rows, in x's dtype or quantised.

    Raises:
        ValueError, TypeError: if a tensor or an option does not fit x.
        UnsupportedError: on a GPU, for float64 or more than 5 dimensions, of which groups count as one.
    """
    wanted = wanted_result(quant, quant_block, quant_scale, out)
    call = GatedRmsNorm(wanted, x, z, weight, kind, gate_first, group_size, normalize, eps, weight_offset)
    return delivered(_OPERATOR(call), wanted, out, x)


class GatedRmsNorm(NamedTuple, Generic[A]):
    out: Result[A]
    x: Rows[A]
    z: Rows[A]
    weight: Rows[A] | None
    kind: str
    gate_first: bool
    group_size: int | None
    normalize: bool
    eps: float
    weight_offset: float


def _check(call: GatedRmsNorm[Array], on_gpu: bool) -> Outputs:
    x, z, weight = call.x, call.z, call.weight
    check_float_rows(x, on_gpu)
    check_dtype(z, [x.dtype])
    width = size = x.shape[-1]
    gates = x.shape
    if call.group_size is not None:
        if width % (size := as_positive("group_size", call.group_size)) != 0:
            raise ValueError(f"group_size must divide the width of x, {width}, but it is {size}")
        check_row_shape("x in groups", grouped := (*x.shape[:-1], width // size, size), on_gpu)
        gates = grouped if z.ndim > x.ndim else gates
    check_shape(z, gates, "that of x, or of x in groups")
    if weight is not None:
        check_dtype(weight, FLOATS)
        check_shape(weight, [size if weight.shape == (size,) else width], "the width of x, or group_size")
    elif call.weight_offset != 0:
        raise ValueError("weight_offset is added to weight, which is None")
    as_choice("kind", call.kind, ["silu", "sigmoid"])
    as_float("eps", call.eps, low=0)
    return output_stage.check_output(call.out, x.shape, x, on_gpu)


def _reference(call: GatedRmsNorm[Tensor]) -> None:
    dtype, size = torch.promote_types(call.x.dtype, torch.float32), call.group_size or call.x.shape[-1]
    x = call.x.to(dtype).unflatten(-1, (call.x.shape[-1] // size, size))
    z = call.z.to(dtype).contiguous().view(x.shape)
    gate = torch.nn.functional.silu(z) if call.kind == "silu" else z.sigmoid()
    x = x * gate if call.gate_first else x
    x = normalized(x, eps=call.eps) if call.normalize else x
    if call.weight is not None:
        x = x * (call.weight.to(dtype) + call.weight_offset).view(-1, size)
    write_result(call.out, (x if call.gate_first else x * gate).flatten(-2))


def _steps(call: GatedRmsNorm[Array], steps: Steps) -> None:
    """Each group is a row of the kernel's."""
    x, z, out, weight = call.x, call.z, call.out, beside(call.x, call.weight, steps)
    groups, unquantized = x.shape[-1] // (call.group_size or x.shape[-1]), None

    def in_groups(rows: Array) -> Array:
        size, stride = rows.shape[-1] // groups, rows.strides[-1]
        return steps.view(rows, (*rows.shape[:-1], groups, size), (*rows.strides[:-1], size * stride, stride))

    if groups > 1 or z.ndim > x.ndim:
        if not _has_scales_in_groups(out, x.shape, x.shape[-1] // groups):
            out = Result(unquantized := steps.empty(x.shape, x.dtype))
        weight = in_groups(weight) if weight and weight.shape == x.shape[-1:] else weight
        x, z = in_groups(x), z if z.ndim > x.ndim else in_groups(z)
        out = out._replace(data=in_groups(out.data), scale=in_groups(out.scale) if out.block else out.scale)
    output_stage.launch_rows(
        GATED_RMS_NORM, {}, out, x.shape, steps, x, z=z, weight=weight, eps=call.eps, weight_offset=call.weight_offset,
        silu=call.kind == "silu", gate_first=call.gate_first, normalize=call.normalize,
    )  # fmt: skip
    if unquantized:
        quantize_into(call.out, unquantized, steps)


def _has_scales_in_groups(out: Result[Array], shape: Sequence[int], size: int) -> bool:
    """Whether the result can be written by the kernel, with no block that spans two groups."""
    if out.format is None:
        return True
    columns = 1 if out.block is None else formats.block_sides(shape, out.block, True)[1]
    return output_stage.fuses(out, shape) and size % columns == 0


_OPERATOR = Operator(
    "gated_rms_norm", GatedRmsNorm, check=_check, reference=_reference, steps=_steps, names=output_stage.RESULT_NAMES,
    in_place=lambda call: (call.x, call.out.data),
)  # fmt: skip
