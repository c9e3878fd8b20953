"""From codes and scales to a tensor."""

from typing import Any

import torch
from torch import Tensor

from neve.ops.quant import reference, rules
from neve.ops.quant.formats import ceil_div
from neve.ops.quant.kernels import DEQUANTIZE
from neve.ops.quant.quantized import Quantized
from neve.runtime import tensors
from neve.runtime.launch import find_launch
from neve.runtime.operator import Function, Operator


def dequantize(x: Quantized, *, dtype: torch.dtype = torch.bfloat16, out: Tensor | None = None) -> Tensor:
    """Each code times its scale, in `dtype`, at whose largest finite value it saturates."""
    if not isinstance(x, Quantized):
        raise TypeError(f"x must be a Quantized, not {type(x).__name__}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    options = x.format, x.block, x.scale_layout, tensors.DTYPE_NAMES[dtype]
    result: Tensor = _OPERATOR.run([x.data, x.scale, x.global_scale, out], options)[-1]
    return result


def _reference(
    data: Tensor, scale: Tensor, global_scale: Tensor | None, out: Tensor, code: int, rows: int, columns: int,
    swizzled: bool,
) -> None:  # fmt: skip
    if swizzled:
        scale = reference.unswizzle(scale, out.shape[-2], ceil_div(out.shape[-1], columns))
    out.copy_(reference.dequantize(data, scale, global_scale, code, rows, columns, out.dtype))


def _find(data: Tensor, scale: Tensor, global_scale: Any, out: Tensor, *constants: Any) -> Function:
    return find_launch(DEQUANTIZE, out.get_device(), dtype=tensors.dtype_name(out)).function


_OPERATOR = Operator(
    "dequantize",
    inputs=("x.data", "x.scale", "x.global_scale"),
    outputs=("out",),
    required=("x.data", "x.scale"),
    strided=("x.scale",),
    constants="int code, SymInt block_rows, SymInt block_columns, bool swizzled",
    plan=rules.plan_dequantize,
    reference=_reference,
    find=_find,
)
