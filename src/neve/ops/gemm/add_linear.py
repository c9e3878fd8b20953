"""A GEMM whose result is added to the residual."""

from typing import Any, Generic, NamedTuple

from torch import Tensor

from neve.ops.gemm import checks
from neve.ops.gemm.dense.linear import Linear, check_linear, exact_product
from neve.ops.gemm.dense.tiling import round_tokens
from neve.ops.gemm.fusion import launch_fused_gemm
from neve.ops.quant.encoded import encoded
from neve.ops.quant.operand import Operand, operand_of
from neve.ops.quant.quantized import Quantized
from neve.runtime.arrays import Array
from neve.runtime.buckets import Buckets
from neve.runtime.checks import Outputs, check_float, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Strided, Updated
from neve.runtime.steps import Steps


def add_linear_(
    residual: Tensor,
    x: Tensor | Quantized,
    w: Tensor | Quantized,
    *,
    bias: Tensor | None = None,
    batch_invariant: bool = False,
) -> None:
    """`residual += linear(x, w)`: a layer's output or down projection, with its residual sum.

    Args:
        residual: `[..., N]`, in bfloat16, float16 or float32.
        x, w, bias, batch_invariant: as in `linear`.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for what `linear` does not take.
    """
    _OPERATOR(AddLinear(operand_of(x), operand_of(w), bias, residual, batch_invariant))


class AddLinear(NamedTuple, Generic[A]):
    x: Operand[A]
    w: Operand[A]
    bias: Strided[A] | None
    residual: Updated[A]
    batch_invariant: bool


def _product(call: AddLinear[Any]) -> Linear[Any]:
    return Linear(call.x, call.w, call.bias, call.residual, None, call.batch_invariant)


def _check(call: AddLinear[Array], on_gpu: bool) -> Outputs:
    check_float(call.residual, on_gpu)
    check_shape(call.residual, check_linear(_product(call), on_gpu)["out"].shape, "that of the product of x and w")
    return {}


def _reference(call: AddLinear[Tensor]) -> None:
    call.residual.copy_(call.residual + exact_product(_product(call)))


def _steps(call: AddLinear[Array], steps: Steps) -> None:
    x, w = encoded(call.x), encoded(call.w)
    launch_fused_gemm(x, w, call.bias, call.residual, call.batch_invariant, steps, accumulates=True)


_OPERATOR = Operator(
    "add_linear", AddLinear, check=_check, reference=_reference, steps=_steps, names=checks.operand_names("x", "w"),
    buckets=Buckets(("x.data", "x.scale", "x.zeros", "residual"), round_tokens),
)  # fmt: skip
