"""From a tensor to codes and scales."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from neve.ops.quant import reference, rules
from neve.ops.quant.output import OUTPUTS, find_quantizer, run_quantized
from neve.ops.quant.quantized import Quantized
from neve.runtime.operator import Function, Operator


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
    """
    given = [x, scale if isinstance(scale, Tensor) else None]
    return run_quantized(
        _OPERATOR, given, (), ("format", "block", "scale"), format, block, scale, out, scale_layout, pow2
    )


def _find(x: Tensor, given: Any, out: Tensor, scale: Tensor, global_scale: Any, *constants: Any) -> Function:
    _, block_rows, *_, given_constant = constants
    return find_quantizer(x, given is not None or given_constant != 0, scale, global_scale, block_rows)


_OPERATOR = Operator(
    "quantize",
    inputs=("x", "scale"),
    outputs=OUTPUTS,
    required=("x",),
    strided=("scale", "out.scale"),
    constants=rules.OUTPUT_CONSTANTS,
    plan=rules.plan_quantize,
    reference=reference.write_output,
    find=_find,
)
