"""Takes a GEMM to the kernel, or to cuBLAS."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from neve.ops.gemm.dense import tiling
from neve.ops.gemm.dense.costs import CUBLAS_TOKENS
from neve.ops.gemm.forms import (
    Forms,
    bring_to_forms,
    choose_forms,
    has_fp8_products,
    is_aligned,
    may_skip_swap,
    operand_arguments,
)
from neve.ops.gemm.kernels import LINEAR
from neve.ops.gemm.scaled.dense import try_scaled_gemm
from neve.ops.quant.encoded import PLAIN, Encoded, dequantized
from neve.ops.quant.formats import INT4, INT8
from neve.runtime.arrays import VECTOR, Array
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps, flattens_in_place


def cublas_serves(dtype: str, out_dtype: str, bias: Array | None, batch_invariant: bool) -> bool:
    return not batch_invariant and out_dtype == dtype and (bias is None or bias.dtype == dtype)


def launch_gemm(
    x: Encoded[Array], w: Encoded[Array], bias: Array | None, out: Array, batch_invariant: bool, steps: Steps,
    accumulates: bool = False,
) -> None:  # fmt: skip
    if 0 in out.shape or (not batch_invariant and try_scaled_gemm(x, w, bias, out, accumulates, steps)):
        return
    forms = choose_forms(x, w, out.dtype, LINEAR, steps.gpu)
    if cublas_serves(forms.dtype, out.dtype, bias, batch_invariant):
        tokens = out.shape[-2] if w.data.ndim == 3 else math.prod(out.shape[:-1])
        if w.width % VECTOR != 0 or tokens >= _fewest_tokens_for_cublas(x.code, w.code, forms, steps.gpu):
            left, right = dequantized(x, out.dtype, steps), dequantized(w, out.dtype, steps)
            steps.run(_add_by_cublas if accumulates else _multiply_by_cublas, left.data, right.data, bias, out)
            return
    x, w = bring_to_forms(forms, x, w, steps)
    if out.ndim <= w.data.ndim:
        _launch(forms, x, w, bias, out, batch_invariant, accumulates, steps)
        return
    # Blocks of several rows begin anew in each matrix, which then stay a batch.
    has_row_scales = x.scale is not None and x.scale.ndim > 1
    axes = out.ndim - (1 if x.block_rows == 1 or (x.scale is not None and x.scale.size == 1) else 2)
    scale = steps.flattened(x.scale, axes) if x.scale is not None and has_row_scales else x.scale
    x = x._replace(data=steps.flattened(x.data, axes), scale=scale)
    with flattened_result(out, axes, accumulates, steps) as written:
        _launch(forms, x, w, bias, written, batch_invariant, accumulates, steps)


@contextlib.contextmanager
def flattened_result(out: Array, axes: int, is_read: bool, steps: Steps) -> Iterator[Array]:
    """Makes a result's first dimensions one, by way of scratch if its strides need that."""
    written = out
    if not flattens_in_place(out, axes):
        written = steps.copied(out) if is_read else steps.empty(out.shape, out.dtype)
    yield steps.flattened(written, axes)
    steps.copy(out, written)


def _fewest_tokens_for_cublas(x_code: int, w_code: int, forms: Forms, gpu: Gpu) -> float:
    fewest = CUBLAS_TOKENS[gpu.tier.wgmma]
    if w_code == PLAIN:
        return fewest.plain
    if x_code == PLAIN:
        return fewest.int4 if w_code == INT4 else fewest.other_weights
    if forms.is_native and w_code != INT8 and not has_fp8_products(LINEAR, forms.variant, gpu):
        return fewest.other_weights
    return math.inf


def _launch(
    forms: Forms, x: Encoded[Array], w: Encoded[Array], bias: Array | None, out: Array, batch_invariant: bool,
    accumulates: bool, steps: Steps,
) -> None:  # fmt: skip
    matrices, tokens, features = (1, 1, *out.shape)[-3:]
    shape = tiling.Shape(matrices, tokens, features, w.width)
    chosen = tiling.choose_tiling(shape, forms.variant, steps.gpu, may_skip_swap(forms, w, out), batch_invariant)
    tile, most_blocks, partials = chosen.tile, tiling.most_blocks(steps.gpu, chosen), None
    if chosen.pieces > 1:  # A block has pieces of at most two tiles.
        partials = steps.empty((2 * most_blocks, tile.features, tile.tokens), "float32")
    # The kernel rounds before it adds, so both ways give the same bits.
    adds_itself = accumulates and tile.swap_ab and out.itemsize == 2 and is_aligned(out)
    written = steps.empty(out.shape, out.dtype) if accumulates and not adds_itself else out
    steps.launch(
        LINEAR, forms.variant._asdict(), **operand_arguments(x, w, steps), bias=bias, out=written, partials=partials,
        tile_features=tile.features, tile_tokens=tile.tokens, swap_ab=tile.swap_ab, block_features=chosen.features,
        splits=chosen.splits, pieces=chosen.pieces, shares_columns=chosen.shares_columns,
        shares_rows=chosen.shares_rows, most_blocks=most_blocks, accumulates=adds_itself,
    )  # fmt: skip
    if written is not out:
        steps.add(out, written)


def _multiply_by_cublas(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if w.dim() == 3:
        result = torch.bmm(x, w.mT, out=out) if bias is None else torch.baddbmm(bias[..., None, :], x, w.mT, out=out)
    else:
        x, flat = x.reshape(-1, x.shape[-1]), out.reshape(-1, out.shape[-1])
        result = torch.mm(x, w.mT, out=flat) if bias is None else torch.addmm(bias, x, w.mT, out=flat)
    if result.data_ptr() != out.data_ptr():  # `out` could not be reshaped in place.
        out.copy_(result.view(out.shape))


def _add_by_cublas(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None and out.dim() == 2:
        torch.addmm(out, x, w.mT, out=out)
    else:
        _multiply_by_cublas(x, w, bias, product := out.new_empty(out.shape))
        out.add_(product)
