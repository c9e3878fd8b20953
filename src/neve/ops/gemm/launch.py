"""Takes a product to the kernel, or to cuBLAS."""

import math
from typing import Any

import torch
from torch import Tensor

from neve.ops.gemm import plan, rules
from neve.ops.gemm.forms import BLOCK, Forms, is_aligned
from neve.ops.gemm.kernels import LINEAR
from neve.ops.gemm.operand import split_arguments
from neve.runtime import tensors
from neve.runtime.launch import find_served_card
from neve.runtime.operator import Function
from neve.runtime.rules import ceil_div


def find_product(*arguments: Any) -> Function:
    x, w, bias, out, batch_invariant = split_arguments(arguments, 2, 2)
    if out.numel() == 0:
        return lambda *_: None
    forms, bias_dtype = Forms(x, w, out.dtype), None if bias is None else tensors.dtype_name(bias)
    if rules.cublas_serves(tensors.DTYPE_NAMES[forms.dtype], tensors.dtype_name(out), bias_dtype, batch_invariant):
        card = find_served_card(LINEAR, out.get_device(), **forms.variant._asdict())
        tokens = out.shape[-2] if w.data.dim() == 3 else math.prod(out.shape[:-1])
        if w.depth % 8 != 0 or tokens >= plan.fewest_tokens_for_cublas(x.code, w.code, forms.native, card):
            return _by_cublas
    function = forms.load(LINEAR)
    # An upright tile takes one weight scale for each block of features.
    may_be_upright = forms.native and (not w.scales_blocks or w.rows % BLOCK == 0 or w.rows >= w.data.shape[-2])

    def by_the_kernel(*arguments: Any) -> None:
        x, w, bias, out, batch_invariant = split_arguments(arguments, 2, 2)
        (x, w), result = forms.bring(x, w), out
        if out.dim() > w.data.dim():
            # Blocks of several rows begin anew in each matrix, which then stay a batch.
            end = -2 if x.rows == 1 or x.scale.numel() == 1 else -3
            x, result = x.flattened(end), out.flatten(0, end)

        matrices, tokens, features = (1, 1, *result.shape)[-3:]
        upright = may_be_upright and result.itemsize == 2 and is_aligned(result)
        shape = plan.Shape(matrices, tokens, features, w.depth)
        tiling = plan.choose_tiling(shape, forms.variant, forms.card, upright, batch_invariant)
        partials = None
        if tiling.splits > 1 and not forms.card.hopper:
            partials = out.new_empty((matrices * tiling.splits, tokens, 4 * ceil_div(features, 4)), dtype=torch.float32)
        inputs, constants = forms.arguments(x, w)
        function(*inputs, bias, result, partials, *constants, *tiling, plan.usable_sms(forms.card, tiling))
        if result is not out:
            _copy_back(result, out)

    return by_the_kernel


def _by_cublas(*arguments: Any) -> None:
    x, w, bias, out, _ = split_arguments(arguments, 2, 2)
    left, right = x.dequantized(out.dtype).data, w.dequantized(out.dtype).data.mT
    if right.dim() == 3:
        result = (
            torch.bmm(left, right, out=out) if bias is None else torch.baddbmm(bias[..., None, :], left, right, out=out)
        )
    else:
        left, flat = left.reshape(-1, left.shape[-1]), out.reshape(-1, out.shape[-1])
        result = torch.mm(left, right, out=flat) if bias is None else torch.addmm(bias, left, right, out=flat)
    _copy_back(result, out)


def _copy_back(result: Tensor, out: Tensor) -> None:
    """If `out` could not be reshaped in place."""
    if result.data_ptr() != out.data_ptr():
        out.copy_(result.view(out.shape))
