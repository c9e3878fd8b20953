"""A grouped GEMM through torch's scaled one.

torch wants each segment's scales padded to whole tiles. So the rows themselves are gathered into whole tiles, with at
least one for each segment, and the results are gathered back. The segments' sizes never leave the device.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.gemm.scaled import operands
from neve.ops.quant.encoded import Encoded
from neve.ops.quant.formats import SWIZZLE_TILE
from neve.runtime.arrays import Array, round_up
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

# The major versions of the GPUs on which torch has each format.
_SERVED_ON = {"fp8": (9,), "mxfp8": (10,), "nvfp4": (10,), "mxfp4": (10,)}
_MOST_SEGMENTS = 1023
_TILE_ROWS = SWIZZLE_TILE[0]


def serves(x: Encoded[Array], w: Encoded[Array], out: Array, gpu: Gpu) -> bool:
    matrices = w.data.shape[0]
    format = operands.shared_format(x, w, out.shape[0] // matrices)
    if format is None or operands.major_version(gpu) not in _SERVED_ON[format]:
        return False
    return out.dtype == "bfloat16" and matrices <= _MOST_SEGMENTS and torch_serves(format)


@functools.cache
def torch_serves(format: str) -> bool:
    x, w = operands.zero_operand(format, _TILE_ROWS), operands.zero_operand(format, 1, _TILE_ROWS)
    ends = x.data.new_full([1], _TILE_ROWS, dtype=torch.int32)
    return not operands.is_refused(lambda: _multiply_tiles(x, w, ends))


def launch_scaled_grouped_gemm(
    x: Encoded[Array], w: Encoded[Array], bias: Array | None, out: Array, offsets: Array, order: Array | None,
    slots_per_token: int, clears: bool, steps: Steps,
) -> None:  # fmt: skip
    """The last four are as in `Segments` and `Epilogue`."""
    operands.run_on_operands(steps, _multiply_groups_by_torch, x, w, bias, out, offsets, order, slots_per_token, clears)


def _multiply_groups_by_torch(
    x: Encoded[Tensor], w: Encoded[Tensor], bias: Tensor | None, out: Tensor, offsets: Tensor, order: Tensor | None,
    slots_per_token: int, clears: bool,
) -> None:  # fmt: skip
    rows, last = len(out), len(w.data) - 1
    bounds = offsets.long().clamp(0, rows).cummax(0).values
    heights = (bounds.diff().clamp(min=1) + _TILE_ROWS - 1) // _TILE_ROWS * _TILE_ROWS
    ends = heights.cumsum(0)
    shifts = ends - heights - bounds[:-1]  # From a segment's rows to their places in the tiles.
    places = torch.arange(round_up(rows, _TILE_ROWS) + _TILE_ROWS * len(w.data), device=out.device)

    # A place that is only padding takes some other row, whose result is dropped.
    sources = (places - shifts[torch.searchsorted(ends[:-1], places, right=True)]).clamp(max=rows - 1)
    if order is not None and slots_per_token:
        sources = (order[sources] // slots_per_token).clamp(0, len(x.data) - 1)
    tiles = x._replace(
        data=_rows_of(x.data, sources), scale=_rows_of(operands.scales_by_row(x), sources), swizzled=False
    )
    has_halves = w.global_scale is not None and w.global_scale.shape[1:] == (2,)
    sums = _multiply_tiles(tiles, w._replace(global_scale=None) if has_halves else w, ends.int())

    found = torch.searchsorted(bounds, places[:rows], right=True) - 1
    segments = found.clamp(0, last)
    result = sums.index_select(0, (places[:rows] + shifts[segments]).clamp(0, len(sums) - 1))
    if has_halves and w.global_scale is not None:
        result.view(rows, 2, -1).mul_(w.global_scale[segments, :, None])
    if bias is not None:
        result.add_(bias if bias.dim() == 1 else bias[segments])
    torch.where((found == segments)[:, None], result, result.new_zeros(()) if clears else out, out=out)


def _rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """As bytes, since torch does not index every one-byte float."""
    return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).index_select(0, rows).view(tensor.dtype)


def _multiply_tiles(x: Encoded[Tensor], w: Encoded[Tensor], ends: Tensor) -> Tensor:
    codes = operands.typed_codes(x), operands.typed_codes(w).contiguous().mT
    multiply: Callable[..., Tensor] = F.scaled_grouped_mm  # type: ignore[attr-defined]
    if not x.has_byte_scales:
        of_x, of_w = (operands.plain(operands.scales_by_row(side)[..., 0]) for side in (x, w))
        return multiply(*codes, of_x, F.ScalingType.RowWise, of_w, F.ScalingType.RowWise, offs=ends)
    scales = [operands.swizzled_scales(x)], [operands.swizzled_scales(w).flatten(1)]
    recipes, swizzle = [operands.recipe_of(x)], F.SwizzleType.SWIZZLE_32_4_4
    if recipes == [F.ScalingType.BlockWise1x16]:
        recipes.append(F.ScalingType.TensorWise)
        for of_side, side in zip(scales, (x, w), strict=True):
            factors = torch.ones(len(ends), device=ends.device)
            of_side.append(factors if side.global_scale is None else factors * side.global_scale.flatten())
    return multiply(*codes, scales[0], recipes, scales[1], recipes, swizzle, swizzle, offs=ends)
