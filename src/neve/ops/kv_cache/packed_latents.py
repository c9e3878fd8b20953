"""The rows of a packed latent cache in plain PyTorch: e4m3 codes, their float32 scales, and then the RoPE part."""

import torch
from torch import Tensor

from neve.ops.kv_cache.latent import SCALED_RUN

_E4M3 = torch.float8_e4m3fn


def pack_latents(latent: Tensor, rope: Tensor) -> Tensor:
    runs = latent.float().unflatten(-1, (-1, SCALED_RUN))
    # A tensor as the divisor, as torch on a GPU would multiply by a number's reciprocal.
    scales = runs.abs().amax(-1) / runs.new_tensor(torch.finfo(_E4M3).max)
    scales = scales.clamp(min=torch.finfo(torch.float32).smallest_normal)
    codes = (runs / scales[..., None]).flatten(-2).to(_E4M3)
    return torch.cat([part.contiguous().view(torch.uint8) for part in (codes, scales, rope) if part.shape[-1]], -1)


def unpack_latents(rows: Tensor, width: int, dtype: torch.dtype) -> list[Tensor]:
    """Returns the latents, each a code times its scale and rounded to `dtype`, and the RoPE parts."""
    codes, scales, rope = rows.tensor_split([width, width + width // SCALED_RUN * 4], -1)
    latent = codes.view(_E4M3).float() * _viewed(scales, torch.float32).repeat_interleave(SCALED_RUN, -1)
    return [latent.to(dtype), _viewed(rope, dtype)]


def _viewed(row_bytes: Tensor, dtype: torch.dtype) -> Tensor:
    """It copies them, as they need not be aligned."""
    values = row_bytes.new_empty(*row_bytes.shape[:-1], row_bytes.shape[-1] // dtype.itemsize, dtype=dtype)
    values.view(-1).view(torch.uint8).copy_(row_bytes.flatten())
    return values
