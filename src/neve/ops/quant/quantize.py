"""From a tensor to codes and scales."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from torch import Tensor

from neve.ops.quant import result
from neve.ops.quant.quantized import Quantized
from neve.runtime.arrays import Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows
from neve.runtime.row_checks import check_float_rows
from neve.runtime.steps import Steps

_KEYWORDS = result.Keywords("format", "block", "scale")


def quantize(
    x: Tensor,
    format: str,
    *,
    block: Sequence[int] | None = None,
    scale: float | Tensor | None = None,
    scale_layout: str = "row",
    pow2: bool = False,
    out: Quantized | None = None,
) -> Quantized:
    """Divides each block of x by a scale that takes its largest magnitude to the largest code, and rounds.

    Args:
        x: `[..., rows, columns]`.
        format: "fp8", "fp8_e5m2", "int8", "int4", "fp6", "nvfp4", "mxfp4" or "mxfp8".
        block: the `(rows, columns)` that a scale covers, -1 meaning all. None is the whole tensor, or the format's own.
        scale: a static scale: a number, a scalar tensor or one for each block. In NVFP4, the global scale.
        scale_layout: the scales' order in memory: "row", "column" or "swizzled".
        pow2: round the scales up to powers of two.
        out: where to write; its scale layout is kept.

    Returns:
        The codes and their scales.

    Raises:
        ValueError, TypeError: for options that do not go together, or a width that the format cannot pack.
        UnsupportedError: on a GPU, for float64 or a block that is neither a multiple of 16 wide nor the whole row.
    """
    wanted = result.quantized_result(_KEYWORDS, format, block, scale, out, scale_layout, pow2)
    return result.as_quantized(_OPERATOR(Quantize(wanted, x)), wanted, out, x.dtype)


class Quantize(NamedTuple, Generic[A]):
    out: result.Result[A]
    x: Rows[A]


def _check(call: Quantize[Array], on_gpu: bool) -> Outputs:
    check_float_rows(call.x, on_gpu)
    return result.check_result(call.out, call.x.shape, call.x.dtype, _KEYWORDS.scale, on_gpu)


def _reference(call: Quantize[Tensor]) -> None:
    result.write_result(call.out, call.x)


def _steps(call: Quantize[Array], steps: Steps) -> None:
    result.quantize_into(call.out, call.x, steps)


_OPERATOR = Operator("quantize", Quantize, check=_check, reference=_reference, steps=_steps, names=_KEYWORDS.as_names())
