"""What the operators on the row loop share: `quant=`, `out=`, and operands in any float dtype."""

from collections.abc import Sequence
from typing import Any, TypedDict

from torch import Tensor

from neve.build.kernel import Kernel, Variant
from neve.ops.quant import formats, result
from neve.ops.quant.formats import CODES, FORMATS, UNIT
from neve.ops.quant.quantized import Quantized
from neve.ops.quant.result import Result
from neve.runtime.arrays import Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Results
from neve.runtime.steps import Steps

_KEYWORDS = result.Keywords("quant", "quant_block", "quant_scale")
_NEW_TENSOR: Result[Any] = Result()
_FUSED_BLOCK_WIDTHS = [UNIT << doublings for doublings in range(6)]
RESULT_NAMES = _KEYWORDS.as_names()


class PlainOptions(TypedDict, total=False):
    quant: None
    out: Tensor | None


class QuantOptions(TypedDict, total=False):
    quant_block: Sequence[int] | None
    quant_scale: float | Tensor | None
    out: Quantized | None


def wanted_result(
    quant: str | None, quant_block: Sequence[int] | None, quant_scale: float | Tensor | None, out: Any
) -> Result[Tensor]:
    if quant is not None:
        return result.quantized_result(_KEYWORDS, quant, quant_block, quant_scale, out)
    if quant_block is not None or quant_scale is not None:
        raise ValueError("quant_block and quant_scale need quant, a format such as 'fp8'")
    return _NEW_TENSOR if out is None else Result(out)


def delivered(results: Results, wanted: Result[Tensor], out: Any, x: Tensor) -> Tensor | Quantized:
    data: Tensor = results[0]
    return data if wanted.format is None else result.as_quantized(results, wanted, out, x.dtype)


def check_output(out: Result[Array], shape: Sequence[int], x: Array, on_gpu: bool) -> Outputs:
    return result.check_result(out, shape, x.dtype, _KEYWORDS.scale, on_gpu)


def beside(x: Array, operand: Array | None, steps: Steps) -> Array | None:
    """The kernels read a weight or a table in x's dtype or float32. Any other is converted, which is exact."""
    return operand if operand is None or operand.dtype in (x.dtype, "float32") else steps.copied(operand, "float32")


def launch_rows(
    kernel: Kernel, variant: Variant, out: Result[Array], shape: Sequence[int], steps: Steps, x: Array, **source: Any
) -> None:
    """Launches a source for the row loop, whose values have `shape`. A result that it cannot write takes two steps."""
    fused = out.format is not None and fuses(out, shape)
    first = out if fused or out.format is None else Result(steps.empty(shape, x.dtype))
    variant = {"dtype": x.dtype, **variant, "quantized": int(fused)}
    steps.launch(kernel, variant, x=x, **source, **result.stage_arguments(first, shape, steps))
    if first is not out:
        result.quantize_into(out, first.data, steps)


def fuses(out: Result[Array], shape: Sequence[int]) -> bool:
    """The launcher refuses any other result (`fits_bytes` in rows/output.cuh)."""
    format = FORMATS[str(out.format)]
    if CODES[format.code].bits != 8 or format.scale_dtype != "float32":
        return False
    if out.block is None or out.is_static:
        return out.block is None and out.is_static
    rows, columns = formats.block_sides(shape, out.block, True)
    return rows == 1 and (columns in _FUSED_BLOCK_WIDTHS or columns >= shape[-1])
