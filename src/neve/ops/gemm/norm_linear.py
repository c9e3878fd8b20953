"""RMSNorm and the GEMM after it."""

from typing import Any, Generic, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from neve.ops.gemm import checks
from neve.ops.gemm.dense.linear import Linear, check_linear, exact_product
from neve.ops.gemm.fusion import Norm, launch_fused_gemm
from neve.ops.quant.encoded import Encoded, encoded
from neve.ops.quant.operand import Operand, operand_of
from neve.ops.quant.quantized import Quantized
from neve.ops.quant.result import Result
from neve.ops.rows.rms_norm import RmsNorm, check_norm, normalize
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows, Strided
from neve.runtime.steps import Steps
from neve.runtime.tensors import optional_dtype_name


class _Options(TypedDict, total=False):
    eps: float
    weight_offset: float
    bias: Tensor | None
    out_dtype: torch.dtype | None
    batch_invariant: bool
    out: Tensor | None
    activation: str | None
    interleaved: bool
    limit: float | None


@overload
def norm_linear(
    x: Tensor, norm_weight: Tensor | None, w: Tensor | Quantized,
    *, return_normalized: Literal[False] = False, **options: Unpack[_Options],
) -> Tensor: ...  # fmt: skip
@overload
def norm_linear(
    x: Tensor, norm_weight: Tensor | None, w: Tensor | Quantized,
    *, return_normalized: Literal[True], **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    w: Tensor | Quantized,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    activation: str | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    return_normalized: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`linear(rms_norm(x, norm_weight), w)`, with the normalised rows rounded to x's dtype.

    Args:
        x: `[..., K]`.
        norm_weight, eps, weight_offset: the norm's, as in `rms_norm`. The weight is fastest in x's dtype.
        w, bias, out_dtype, batch_invariant, out, activation, interleaved, limit: as in `linear`.
        return_normalized: also return the normalised rows, which a router shares with its experts.

    Returns:
        What `linear` does, or that and the normalised rows.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for what `linear` does not take.
    """
    call = NormLinear(
        operand_of(w), x, norm_weight, eps, weight_offset, bias, out, optional_dtype_name("out_dtype", out_dtype),
        batch_invariant, activation, interleaved, limit, return_normalized,
    )  # fmt: skip
    result, normalized = _OPERATOR(call)
    return (result, normalized) if return_normalized else result


class NormLinear(NamedTuple, Generic[A]):
    w: Operand[A]
    x: Rows[A]
    norm_weight: Rows[A] | None
    eps: float
    weight_offset: float
    bias: Strided[A] | None
    out: Output[A]
    out_dtype: str | None
    batch_invariant: bool
    activation: str | None = None
    interleaved: bool = False
    limit: float | None = None
    return_normalized: bool = False
    normalized: Output[A] = None


def _product(call: NormLinear[Any], x: Any) -> Linear[Any]:
    return Linear(Operand(x), call.w, *[getattr(call, name) for name in Linear._fields[2:]])


def check_norm_linear(call: NormLinear[Array], on_gpu: bool) -> Outputs:
    outputs = check_linear(_product(call, call.x), on_gpu)
    check_norm(RmsNorm(Result(), call.x, call.norm_weight, call.eps, call.weight_offset), on_gpu)
    if call.return_normalized:
        outputs["normalized"] = Allocation(call.x.shape, call.x.dtype)
    return outputs


def norm_linear_reference(call: NormLinear[Tensor]) -> None:
    normalized = normalize(call.x, call.norm_weight, call.eps, call.weight_offset).to(call.x.dtype)
    call.out.copy_(exact_product(_product(call, normalized)))
    if call.normalized is not None:
        call.normalized.copy_(normalized)


def launch_norm_linear(call: NormLinear[Array], steps: Steps) -> None:
    norm, gate = Norm(call.norm_weight, call.eps, call.weight_offset, call.normalized), _product(call, call.x).gate
    x, w = Encoded(call.x), encoded(call.w)
    launch_fused_gemm(x, w, call.bias, call.out, call.batch_invariant, steps, norm=norm, gate=gate)


_OPERATOR = Operator(
    "norm_linear", NormLinear, check=check_norm_linear, reference=norm_linear_reference, steps=launch_norm_linear,
    names=checks.operand_names("w"),
)  # fmt: skip
