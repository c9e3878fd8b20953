"""From codes and scales to a tensor."""

from typing import Any

import torch
from torch import Tensor

from neve.ops.quant import reference, rules
from neve.ops.quant.formats import INT4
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
    options = x.encoding, tensors.DTYPE_NAMES[dtype]
    result: Tensor = _OPERATOR.run([x.data, x.scale, x.zeros, x.global_scale, out], options)[-1]
    return result


def _reference(data: Tensor, scale: Tensor, zeros: Any, global_scale: Any, out: Tensor, *constants: Any) -> None:
    out.copy_(reference.dequantize(data, scale, zeros, global_scale, out.dtype, *constants))


def find_dequantizer(device: int, dtype: str, code: int, packed: bool) -> Function:
    """It takes the op's arguments."""
    function = find_launch(DEQUANTIZE, device, dtype=dtype).function
    if packed and code == INT4:
        return lambda data, scale, *rest: function(data, scale.mT, *rest)
    return function


def _find(data: Tensor, scale: Tensor, zeros: Any, global_scale: Any, out: Tensor, *constants: Any) -> Function:
    return find_dequantizer(out.get_device(), tensors.dtype_name(out), constants[0], constants[-1])


_OPERATOR = Operator(
    "dequantize",
    inputs=("x.data", "x.scale", "x.zeros", "x.global_scale"),
    outputs=("out",),
    required=("x.data", "x.scale"),
    strided=("x.scale",),
    constants=rules.operand_schema("x"),
    plan=rules.plan_dequantize,
    reference=_reference,
    find=_find,
)
