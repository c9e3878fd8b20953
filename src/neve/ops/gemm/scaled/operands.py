"""Which operands torch's scaled products take, and the forms in which they take them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neve.build.arch import parse_target
from neve.build.tiers import BLACKWELL_RTX_TIER, BLACKWELL_TIER
from neve.ops.gemm.forms import BLOCK, aligned
from neve.ops.quant import reference
from neve.ops.quant.encoded import Encoded
from neve.ops.quant.formats import E2M1, E4M3
from neve.ops.quant.kernels import UNPACK_FP4
from neve.runtime.arrays import Array
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

FEWEST_TOKENS = 128
"""For each matrix. Below that, reading the weights bounds our kernels too."""
_FEATURE_ALIGNMENT = _BYTE_ALIGNMENT = 16
_BY_BLOCKS = {(E4M3, 32): "mxfp8", (E2M1, 16): "nvfp4", (E2M1, 32): "mxfp4"}


def major_version(gpu: Gpu) -> int | None:
    """That of the GPU itself, if it runs one of Blackwell's tiers. Under NEVE_TIER it may be Hopper's."""
    is_blackwell = gpu.tier in (BLACKWELL_TIER, BLACKWELL_RTX_TIER)
    return parse_target(gpu.target_name).machine.capability[0] if is_blackwell else None


def shared_format(x: Encoded[Array], w: Encoded[Array], tokens: int) -> str | None:
    """None unless both are in one format that torch knows, and the product is large. Unpacking costs a pass."""
    # With whole blocks of K, no swizzled scale of a real row is padding, which could be NaN.
    is_whole = w.width % BLOCK == 0 and w.data.shape[-2] % _FEATURE_ALIGNMENT == 0
    is_large = tokens >= FEWEST_TOKENS * (2 if w.packing else 1)
    format = _format_of(x)
    return format if is_whole and is_large and format == _format_of(w) else None


def _format_of(side: Encoded[Array]) -> str | None:
    if side.scale is None:
        return None
    if side.has_byte_scales:
        format = _BY_BLOCKS.get((side.code, side.block_columns))
    else:
        has_row_scales = not side.has_block_scales and (side.block_rows == 1 or side.scale.size == 1)
        format = "fp8" if side.code == E4M3 and has_row_scales else None
    return format if side.global_scale is None or format == "nvfp4" else None


def run_on_operands(
    steps: Steps, function: Callable[..., None], x: Encoded[Array], w: Encoded[Array], *others: Any
) -> None:
    """Adds a call of `function(x, w, *others)`, whose codes are aligned and in their natural order."""
    fields = len(x)

    @functools.wraps(function)
    def call(*values: Any) -> None:
        function(Encoded(*values[:fields]), Encoded(*values[fields : 2 * fields]), *values[2 * fields :])

    steps.run(call, *_in_natural_order(x, steps), *_in_natural_order(w, steps), *others)


def _in_natural_order(side: Encoded[Array], steps: Steps) -> Encoded[Array]:
    codes = aligned(side.data, steps)
    if side.packing:
        steps.launch(UNPACK_FP4, {}, x=codes, out=(codes := steps.empty(codes.shape, codes.dtype)))
    return side._replace(data=codes, packing=0)


def plain(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, as cuBLASLt and CUTLASS want every tensor."""
    return tensor if is_plain(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % _BYTE_ALIGNMENT == 0


def typed_codes(side: Encoded[Tensor]) -> Tensor:
    return side.data.view(torch.float4_e2m1fn_x2) if side.code == E2M1 else side.data


def scales_by_row(side: Encoded[Tensor]) -> Tensor:
    """`[..., rows, blocks]`"""
    assert side.scale is not None
    rows, blocks = side.data.shape[:-1], side.width // side.block_columns if side.has_byte_scales else 1
    return reference.unswizzle(side.scale, rows[-1], blocks) if side.swizzled else side.scale.expand(*rows, blocks)


def swizzled_scales(side: Encoded[Tensor]) -> Tensor:
    """Each matrix's in tiles of 128 rows by 4 blocks, which torch calls SWIZZLE_32_4_4."""
    assert side.scale is not None
    return plain(side.scale if side.swizzled else reference.swizzle(side.scale))


def recipe_of(side: Encoded[Tensor]) -> Any:
    kinds = torch.nn.functional.ScalingType
    return kinds.BlockWise1x16 if side.block_columns == 16 else kinds.BlockWise1x32


def zero_operand(format: str, *rows: int) -> Encoded[Tensor]:
    """The smallest that torch takes, on the current GPU."""
    if format == "fp8":
        codes = torch.zeros(*rows, BLOCK, dtype=torch.float8_e4m3fn, device="cuda")
        return Encoded(codes, torch.ones(*rows, 1, device="cuda"), code=E4M3, block_columns=BLOCK)
    code, block = next(key for key, name in _BY_BLOCKS.items() if name == format)
    codes = torch.zeros(*rows, BLOCK // 2 if code == E2M1 else BLOCK, dtype=torch.uint8, device="cuda")
    scales = codes.new_zeros(*rows, BLOCK // block).view(torch.float8_e4m3fn if block == 16 else torch.float8_e8m0fnu)
    return Encoded(codes if code == E2M1 else codes.view(torch.float8_e4m3fn), scales, code=code, block_columns=block)


def is_refused(product: Callable[[], object]) -> bool:
    """What torch serves also depends on its release, and on whether it was built with MSLK's kernels."""
    try:
        product()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return True
    return False
