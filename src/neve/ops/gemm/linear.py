"""The product of activations and weights, either of which may be quantised."""

from typing import Any

import torch
from torch import Tensor

from neve.ops.gemm import rules
from neve.ops.gemm.launch import find_product, split_arguments
from neve.ops.gemm.operand import Operand
from neve.ops.quant import reference
from neve.ops.quant.formats import Encoding
from neve.ops.quant.quantized import TENSORS, Quantized
from neve.runtime import tensors
from neve.runtime.operator import Operator


def linear(
    x: Tensor | Quantized,
    w: Tensor | Quantized,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ w.mT + bias`, summed in float32.

    Args:
        x: `[..., K]`, or `[G, M, K]` with a batch of weights.
        w: `[N, K]` or `[G, N, K]`. One of 4 bits is fastest after `pack_weight`.
        bias: `[N]`, or `[G, N]` with a batch of weights.
        out_dtype: by default that of `out`, or of a side that is not quantised, or else bfloat16.
        batch_invariant: give a row the same bits whatever other rows the call has.
    """
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype or None, not {out_dtype!r}")
    (x_tensors, x_encoding), (w_tensors, w_encoding) = _parts(x), _parts(w)
    options = x_encoding, w_encoding, out_dtype and tensors.DTYPE_NAMES[out_dtype], bool(batch_invariant)
    result: Tensor = _OPERATOR.run([*x_tensors, *w_tensors, bias, out], options)[-1]
    return result


def _parts(side: Tensor | Quantized) -> tuple[tuple[Any, ...], Encoding | None]:
    if isinstance(side, Quantized):
        return (side.data, side.scale, side.zeros, side.global_scale), side.encoding
    return (side, None, None, None), None


def _reference(*arguments: Any) -> None:
    (x, w, bias, out), batch_invariant = split_arguments(arguments), arguments[-1]
    dtype = torch.float64 if torch.float64 in (x.data.dtype, w.data.dtype, out.dtype) else torch.float32
    left, right = _values(x, dtype), _values(w, dtype)
    if batch_invariant and out.numel() > 0:
        # BLAS chooses its order of summation by the number of rows.
        matrices = zip(left, right, strict=True) if right.dim() == 3 else [(left.reshape(-1, x.depth), right)]
        sums = torch.stack([matrix @ row.clone() for rows, matrix in matrices for row in rows]).view(out.shape)
    else:
        sums = left @ right.mT
    out.copy_(sums if bias is None else sums + (bias[:, None] if bias.dim() == 2 else bias))


def _values(side: Operand, dtype: torch.dtype) -> Tensor:
    if side.code == rules.PLAIN:
        return side.data.to(dtype).contiguous()
    return reference.dequantize(side.data, side.scale, side.zeros, side.global_scale, dtype, *side[4:]).contiguous()


_OPERATOR = Operator(
    "linear",
    inputs=(*(name for side in "xw" for name in (side, *(f"{side}.{part}" for part in TENSORS[1:]))), "bias"),
    outputs=("out",),
    required=("x", "w"),
    strided=("x.scale", "w.scale", "bias"),
    constants=rules.CONSTANTS,
    plan=rules.plan_linear,
    reference=_reference,
    find=find_product,
)
