"""The product of activations and weights, either of which may be quantised."""

from typing import Any

import torch
from torch import Tensor

from neve.ops.gemm import operand, rules
from neve.ops.gemm.launch import find_product
from neve.ops.quant.quantized import Quantized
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
    parts, encodings = operand.parts_of(x, w)
    options = encodings, tensors.optional_dtype_name("out_dtype", out_dtype), bool(batch_invariant)
    result: Tensor = _OPERATOR.run([*parts, bias, out], options)[-1]
    return result


def _reference(*arguments: Any) -> None:
    x, w, bias, out, batch_invariant = operand.split_arguments(arguments, 2, 2)
    left, right = (side.values(operand.exact_dtype(x.data, w.data, out)) for side in (x, w))
    if batch_invariant and out.numel() > 0:
        matrices = zip(left, right, strict=True) if right.dim() == 3 else [(left.reshape(-1, x.depth), right)]
        sums = torch.stack([operand.multiply_by_rows(*pair) for pair in matrices]).view(out.shape)
    else:
        sums = left @ right.mT
    out.copy_(sums if bias is None else sums + (bias[:, None] if bias.dim() == 2 else bias))


_OPERATOR = Operator(
    "linear",
    inputs=(*operand.tensor_names("x", "w"), "bias"),
    outputs=("out",),
    required=("x", "w"),
    strided=("x.scale", "w.scale", "bias"),
    constants=f"{operand.schema('x', 'w')}, bool batch_invariant",
    plan=rules.plan_linear,
    reference=_reference,
    find=find_product,
)
