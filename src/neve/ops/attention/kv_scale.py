"""A KV cache's scale, which users give as a number or a tensor, and ops take as both."""

from typing import NamedTuple

import torch

from neve.ops.attention.options import kv_scale_constant


class KvScale(NamedTuple):
    tensor: torch.Tensor | None
    constant: float
    """Counts where there is no tensor."""

    def per_head(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Broadcasts against [..., KV heads, head dim]."""
        scale = torch.tensor(self.constant, dtype=torch.float32) if self.tensor is None else self.tensor
        return scale.to(device, dtype).reshape(-1, 1)


def split_kv_scale(name: str, scale: float | torch.Tensor | None) -> KvScale:
    if isinstance(scale, torch.Tensor):
        return KvScale(scale, 1.0)
    return KvScale(None, kv_scale_constant(name, scale))
