"""`ltx_kernels.nvfp4`. Its tensor scales decode, and by default a byte's high nibble is its first element."""

import torch
import torch.nn.functional as F
from torch import Tensor

import neve
from neve.compat.operands import swizzled
from neve.ops.quant.formats import CODES, E2M1, E4M3, scale_layout_of
from neve.runtime.checks import SMALLEST_NORMAL

E2M1_MAX, E4M3_MAX = CODES[E2M1].largest, CODES[E4M3].largest
GLOBAL_RANGE = E2M1_MAX * E4M3_MAX
_BLOCK = 16


def is_available() -> bool:
    return True


def unavailable_reason() -> str | None:
    return None


def scale_shape(rows: int, k: int) -> tuple[int, ...]:
    return tuple(scale_layout_of((rows, k), "nvfp4", (1, _BLOCK), "swizzled").shape)


def per_tensor_decode_scale(x: Tensor) -> Tensor:
    return (x.detach().nan_to_num().abs().amax().float() / GLOBAL_RANGE).clamp(min=SMALLEST_NORMAL)


def fixed_scale_one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


def _in_order(codes: Tensor, hi_first: bool) -> Tensor:
    return codes << 4 | codes >> 4 if hi_first else codes


def quantize_nvfp4(
    x: Tensor, per_tensor_scale: Tensor, *, pad_16x: bool = True, hi_first: bool = True, variant: int = 2
) -> tuple[Tensor, Tensor]:
    if missing := -x.shape[-1] % _BLOCK:
        if not pad_16x:
            raise ValueError(f"without pad_16x the width of x must be a multiple of {_BLOCK}, not {x.shape[-1]}")
        x = F.pad(x, (0, missing))
    result = neve.quantize(x, "nvfp4", scale=per_tensor_scale.float().reshape(()), scale_layout="swizzled")
    return _in_order(result.data, hi_first), result.scale.view(torch.uint8)


def dequantize_nvfp4(
    packed: Tensor, per_tensor_scale: Tensor, block_scales: Tensor, *, out_dtype: torch.dtype = torch.bfloat16,
    hi_first: bool = True,
) -> Tensor:  # fmt: skip
    x = swizzled("block_scales", _in_order(packed, hi_first), block_scales, "nvfp4", per_tensor_scale.float())
    return neve.dequantize(x, dtype=out_dtype)


def scaled_mm_nvfp4(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, block_a: Tensor, block_b: Tensor, *,
    bias: Tensor | None = None, out_dtype: torch.dtype = torch.bfloat16, alpha: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The order of the nibbles does not matter, if both sides have the same."""
    x = swizzled("block_a", a, block_a, "nvfp4", scale_a.float() if alpha is None else None)
    w = swizzled("block_b", b, block_b, "nvfp4", (scale_b if alpha is None else alpha).float())
    return neve.linear(x, w, bias=bias, out_dtype=out_dtype)


def linear_nvfp4(
    x: Tensor, weight: Tensor, weight_block_scale: Tensor, weight_scale: Tensor, *, bias: Tensor | None = None,
    act_scale: Tensor | None = None, hi_first: bool = True, out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:  # fmt: skip
    act_scale = fixed_scale_one(x.device) if act_scale is None else act_scale
    codes, scales = quantize_nvfp4(x.reshape(-1, x.shape[-1]), act_scale, hi_first=hi_first)
    out = scaled_mm_nvfp4(
        codes, weight, act_scale, weight_scale, scales, weight_block_scale, bias=bias, out_dtype=out_dtype
    )
    return out.view(*x.shape[:-1], len(weight))
