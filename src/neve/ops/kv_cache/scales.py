"""A KV cache's scale, which users give as a number or a tensor, and records hold as one of each."""

import torch
from torch import Tensor


def split_scale(scale: float | Tensor | None) -> tuple[Tensor | None, float | None]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def scale_of_heads(tensor: Tensor | None, constant: float | None, like: Tensor) -> Tensor:
    """The references' scale has the dtype of `like`, and broadcasts against `[..., KV heads, head dim]`."""
    scale = torch.tensor(constant or 1.0, dtype=torch.float32) if tensor is None else tensor
    return scale.to(like).reshape(-1, 1)
