"""The GEMM of activations and weights, either of which may be quantised."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.gemm import checks, reference
from neve.ops.gemm.dense.steps import cublas_serves
from neve.ops.gemm.dense.tiling import round_tokens
from neve.ops.gemm.fusion import Gate, launch_fused_gemm
from neve.ops.quant.encoded import encoded, values_of
from neve.ops.quant.operand import Operand, operand_of
from neve.ops.quant.quantized import Quantized
from neve.ops.rows.activation import activate, check_options
from neve.runtime.arrays import Array
from neve.runtime.buckets import Buckets
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Strided
from neve.runtime.row_checks import check_row_shape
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
    activation: str | None = None,
    interleaved: bool = False,
    limit: float | None = None,
) -> Tensor:
    """`x @ w.mT + bias`, summed in float32: a GEMM in 16 bits, W8A8, W8A16, W4A16 or any other pair of formats.

    Args:
        x: `[..., K]`, or `[G, M, K]` with a batch of weights.
        w: `[N, K]` or `[G, N, K]`. One of 4 bits is fastest after `pack_weight`.
        bias: `[N]`, or `[G, N]` with a batch of weights.
        out_dtype: by default that of `out`, or of a side that is not quantised, or else bfloat16.
        batch_invariant: give a row the same bits whatever other rows the call has.
        out: where to write.
        activation: a kind of `neve.activation`. w then holds the gates' rows and then the ups', and the result is
            `activation(gate) * up`.
        interleaved, limit: as in `neve.activation`, for the rows of w.

    Returns:
        `[..., N]`, or with an activation `[..., N / 2]`.

    Raises:
        ValueError, TypeError: if the operands do not fit each other.
        UnsupportedError: on a GPU, for a float32 operand, or a K that is no multiple of 8 for 16-bit weights, of 32 for
            4-bit ones or of 16 for others.
    """
    dtype = optional_dtype_name("out_dtype", out_dtype)
    call = Linear(operand_of(x), operand_of(w), bias, out, dtype, batch_invariant, activation, interleaved, limit)
    result: Tensor = _OPERATOR(call)[0]
    return result


class Linear(NamedTuple, Generic[A]):
    x: Operand[A]
    w: Operand[A]
    bias: Strided[A] | None
    out: Output[A]
    out_dtype: str | None
    batch_invariant: bool
    activation: str | None = None
    interleaved: bool = False
    limit: float | None = None

    @property
    def gate(self) -> Gate | None:
        return None if self.activation is None else Gate(self.activation, self.interleaved, self.limit)


def check_linear(call: Linear[Array], on_gpu: bool) -> Outputs:
    (x, w), plain_dtype = checks.check_operands((call.x, call.w), on_gpu)
    if len(w.shape) not in (2, 3):
        raise ValueError(f"w must be [N, K] or [G, N, K], but its shape is {list(w.shape)}")
    if len(w.shape) == 3 and (len(x.shape) != 3 or x.shape[0] != w.shape[0]):
        raise ValueError(f"x must be [{w.shape[0]}, M, {w.shape[2]}], as w is {list(w.shape)}, not {list(x.shape)}")
    out = checks.check_result(x, w, call.out, call.out_dtype, plain_dtype, on_gpu)
    is_plain = call.x.format is None and call.w.format is None
    any_depth = is_plain and cublas_serves(x.dtype, out.dtype, call.bias, call.batch_invariant)
    checks.check_weight(w, call.w.format, call.bias, on_gpu, any_depth)
    if call.activation is None:
        if call.interleaved or call.limit is not None:
            raise ValueError("interleaved and limit need an activation")
        return {"out": out}
    check_options("activation", call.activation, True, call.interleaved, call.limit)
    if w.shape[-2] % 2 != 0:
        raise ValueError(f"with an activation, w must have an even number of rows, not {w.shape[-2]}")
    checks.check_gate_scales(call.w, call.interleaved)
    if on_gpu and w.shape[-2] > 0:
        check_row_shape("the product", tuple(out.shape), on_gpu)
    return {"out": out._replace(shape=(*out.shape[:-1], w.shape[-2] // 2))}


def exact_product(call: Linear[Tensor]) -> Tensor:
    """The reference's result before it is rounded."""
    dtype, bias, out = reference.exact_dtype(call.x.data, call.w.data, call.out), call.bias, call.out
    x, w = values_of(encoded(call.x), dtype), values_of(encoded(call.w), dtype)
    if call.batch_invariant and out.numel() > 0:
        matrices = zip(x, w, strict=True) if w.dim() == 3 else [(x.reshape(-1, x.shape[-1]), w)]
        sums = torch.stack([reference.multiply_by_rows(*pair) for pair in matrices]).view(*out.shape[:-1], -1)
    else:
        sums = x @ w.mT
    if bias is not None:
        sums = sums + (bias[:, None] if bias.dim() == 2 else bias)
    return sums if call.activation is None else activate(sums, call.activation, True, call.interleaved, call.limit)


def _reference(call: Linear[Tensor]) -> None:
    call.out.copy_(exact_product(call))


def _steps(call: Linear[Array], steps: Steps) -> None:
    launch_fused_gemm(
        encoded(call.x), encoded(call.w), call.bias, call.out, call.batch_invariant, steps, gate=call.gate
    )


_OPERATOR = Operator(
    "linear", Linear, check=check_linear, reference=_reference, steps=_steps, names=checks.operand_names("x", "w"),
    buckets=Buckets(("x.data", "x.scale", "x.zeros", "out"), round_tokens),
)  # fmt: skip
