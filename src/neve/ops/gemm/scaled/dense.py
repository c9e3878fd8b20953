"""A GEMM through torch's scaled product."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.gemm.scaled import operands
from neve.ops.quant.encoded import Encoded
from neve.runtime.arrays import Array
from neve.runtime.steps import Steps
from neve.runtime.tensors import DTYPES
from neve.runtime.torch_private import scaled_mm_into

# The major versions of the GPUs on which torch has each format.
_SERVED_ON = {"fp8": (9, 10, 11, 12), "mxfp8": (10, 11, 12), "nvfp4": (10, 11, 12), "mxfp4": (10,)}


def try_scaled_gemm(
    x: Encoded[Array], w: Encoded[Array], bias: Array | None, out: Array, accumulates: bool, steps: Steps
) -> bool:
    """Adds the steps and returns True, if torch serves the call."""
    format = operands.shared_format(x, w, math.prod(out.shape[:-1])) if w.data.ndim == 2 else None
    if format is None or operands.major_version(steps.gpu) not in _SERVED_ON[format]:
        return False
    # NVFP4's sums are rounded before their global scales, which float16 has not the range for.
    if out.dtype not in (("bfloat16", "float16") if format == "fp8" else ("bfloat16",)):
        return False
    if not torch_serves(format, out.dtype):
        return False
    operands.run_on_operands(steps, _multiply_by_torch, x, w, bias, out, accumulates)
    return True


@functools.cache
def torch_serves(format: str, dtype: str) -> bool:
    x = operands.zero_operand(format, size := operands.FEWEST_TOKENS)
    out = x.data.new_zeros(size, size, dtype=DTYPES[dtype])
    return not operands.is_refused(lambda: _multiply_by_torch(x, x, out.new_zeros(size), out, False))


def _multiply_by_torch(
    x: Encoded[Tensor], w: Encoded[Tensor], bias: Tensor | None, out: Tensor, accumulates: bool
) -> None:
    if x.data.dim() > 2:
        scale = x.scale if x.scale is not None and x.scale.numel() == 1 else operands.scales_by_row(x).flatten(0, -2)
        x = x._replace(data=x.data.flatten(0, -2), scale=scale, swizzled=False)
    written = out if operands.is_plain(out) and not accumulates else out.new_empty(out.shape)
    (_multiply_blocks if x.has_byte_scales else _multiply_rows)(x, w, bias, written.view(-1, out.shape[-1]))
    if written is not out:
        (out.add_ if accumulates else out.copy_)(written)


def _multiply_rows(x: Encoded[Tensor], w: Encoded[Tensor], bias: Tensor | None, out: Tensor) -> None:
    assert x.scale is not None and w.scale is not None
    if x.scale.numel() == w.scale.numel() == 1:
        scales = [operands.plain(side.view(())) for side in (x.scale, w.scale)]
    else:
        of_x, of_w = (operands.plain(operands.scales_by_row(side)[:, 0]) for side in (x, w))
        scales = [of_x[:, None], of_w[None]]
    own_bias = operands.plain(bias) if bias is not None and bias.dtype == out.dtype else None
    scaled_mm_into(out, x.data, w.data.T, scales, own_bias)
    if bias is not None and own_bias is None:
        out.add_(bias)


def _multiply_blocks(x: Encoded[Tensor], w: Encoded[Tensor], bias: Tensor | None, out: Tensor) -> None:
    """torch ignores a bias for MXFP4, and passes NVFP4's global scales through one buffer that all streams share."""
    recipe, swizzle = operands.recipe_of(x), F.SwizzleType.SWIZZLE_32_4_4
    sums = F.scaled_mm(
        operands.typed_codes(x).contiguous(), operands.typed_codes(w).contiguous().T,
        operands.swizzled_scales(x).flatten(), recipe, operands.swizzled_scales(w).flatten(), recipe, swizzle, swizzle,
    )  # fmt: skip
    # With a dimension, a factor is not rounded to the sums' dtype.
    factors = [side.global_scale.view(1) for side in (x, w) if side.global_scale is not None]
    if factors:
        torch.mul(sums, functools.reduce(torch.mul, factors), out=out)
    else:
        out.copy_(sums)
    if bias is not None:
        out.add_(bias)
