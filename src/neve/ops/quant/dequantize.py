"""From codes and scales to a tensor."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.quant.encoded import dequantize_into, encoded, values_of
from neve.ops.quant.operand import Operand, check_quantized, operand_of
from neve.ops.quant.quantized import Quantized
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs, check_float
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output
from neve.runtime.steps import Steps
from neve.runtime.tensors import DTYPE_NAMES


def dequantize(x: Quantized, *, dtype: torch.dtype = torch.bfloat16, out: Tensor | None = None) -> Tensor:
    """Multiplies each code by its scale.

    Args:
        x: in any format and layout, packed or not.
        dtype: of the result, at whose largest finite value it saturates.
        out: where to write.

    Returns:
        The tensor that x stands for.

    Raises:
        ValueError, TypeError: if x's tensors do not fit its format and block.
        UnsupportedError: on a GPU, for float64 or a block that is neither a multiple of 16 wide nor the whole row.
    """
    if not isinstance(x, Quantized):
        raise TypeError(f"x must be a Quantized, not {type(x).__name__}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    result: Tensor = _OPERATOR(Dequantize(operand_of(x), out, DTYPE_NAMES[dtype]))[0]
    return result


class Dequantize(NamedTuple, Generic[A]):
    x: Operand[A]
    out: Output[A]
    dtype: str


def _check(call: Dequantize[Array], on_gpu: bool) -> Outputs:
    shape = check_quantized(call.x, "x", on_gpu)
    check_float(Array("dtype", shape, call.dtype, ()), on_gpu)
    return {"out": Allocation(shape, call.dtype)}


def _reference(call: Dequantize[Tensor]) -> None:
    call.out.copy_(values_of(encoded(call.x), call.out.dtype))


def _steps(call: Dequantize[Array], steps: Steps) -> None:
    dequantize_into(call.out, encoded(call.x), steps)


_OPERATOR = Operator("dequantize", Dequantize, check=_check, reference=_reference, steps=_steps)
