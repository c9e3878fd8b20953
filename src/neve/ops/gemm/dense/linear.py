"""The GEMM of activations and weights, either of which may be quantised."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.gemm import checks, reference
from neve.ops.gemm.dense.steps import add_linear, cublas_serves
from neve.ops.gemm.dense.tiling import round_tokens
from neve.ops.quant.encoded import encoded, values_of
from neve.ops.quant.operand import Operand, operand_of
from neve.ops.quant.quantized import Quantized
from neve.runtime.arrays import Array
from neve.runtime.buckets import Buckets
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Strided
from neve.runtime.steps import Steps
from neve.runtime.tensors import optional_dtype_name


def linear(
    x: Tensor | Quantized,
    w: Tensor | Quantized,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ w.mT + bias`, summed in float32: a GEMM in 16 bits, W8A8, W8A16, W4A16 or any other pair of formats.

    Args:
        x: `[..., K]`, or `[G, M, K]` with a batch of weights.
        w: `[N, K]` or `[G, N, K]`. One of 4 bits is fastest after `pack_weight`.
        bias: `[N]`, or `[G, N]` with a batch of weights.
        out_dtype: by default that of `out`, or of a side that is not quantised, or else bfloat16.
        batch_invariant: give a row the same bits whatever other rows the call has.
        out: where to write.

    Returns:
        `[..., N]`.

    Raises:
        ValueError, TypeError: if the operands do not fit each other.
        UnsupportedError: on a GPU, for a float32 operand, or a K that is no multiple of 8 for 16-bit weights, of 32 for
            4-bit ones or of 16 for others.
    """
    call = Linear(operand_of(x), operand_of(w), bias, out, optional_dtype_name("out_dtype", out_dtype), batch_invariant)
    result: Tensor = _OPERATOR(call)[0]
    return result


class Linear(NamedTuple, Generic[A]):
    x: Operand[A]
    w: Operand[A]
    bias: Strided[A] | None
    out: Output[A]
    out_dtype: str | None
    batch_invariant: bool


def _check(call: Linear[Array], on_gpu: bool) -> Outputs:
    (x, w), plain_dtype = checks.check_operands((call.x, call.w), on_gpu)
    if len(w.shape) not in (2, 3):
        raise ValueError(f"w must be [N, K] or [G, N, K], but its shape is {list(w.shape)}")
    if len(w.shape) == 3 and (len(x.shape) != 3 or x.shape[0] != w.shape[0]):
        raise ValueError(f"x must be [{w.shape[0]}, M, {w.shape[2]}], as w is {list(w.shape)}, not {list(x.shape)}")
    out = checks.check_result(x, w, call.out, call.out_dtype, plain_dtype, on_gpu)
    is_plain = call.x.format is None and call.w.format is None
    any_depth = is_plain and cublas_serves(x.dtype, out.dtype, call.bias, call.batch_invariant)
    checks.check_weight(w, call.w.format, call.bias, on_gpu, any_depth)
    return {"out": out}


def _reference(call: Linear[Tensor]) -> None:
    dtype, bias, out = reference.exact_dtype(call.x.data, call.w.data, call.out), call.bias, call.out
    x, w = values_of(encoded(call.x), dtype), values_of(encoded(call.w), dtype)
    if call.batch_invariant and out.numel() > 0:
        matrices = zip(x, w, strict=True) if w.dim() == 3 else [(x.reshape(-1, x.shape[-1]), w)]
        sums = torch.stack([reference.multiply_by_rows(*pair) for pair in matrices]).view(out.shape)
    else:
        sums = x @ w.mT
    out.copy_(sums if bias is None else sums + (bias[:, None] if bias.dim() == 2 else bias))


def _steps(call: Linear[Array], steps: Steps) -> None:
    add_linear(encoded(call.x), encoded(call.w), call.bias, call.out, call.batch_invariant, steps)


_OPERATOR = Operator(
    "linear", Linear, check=_check, reference=_reference, steps=_steps, names=checks.operand_names("x", "w"),
    buckets=Buckets(("x.data", "x.scale", "x.zeros", "out"), round_tokens),
)  # fmt: skip
