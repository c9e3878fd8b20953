"""`fla.modules`"""

import torch
from torch import Tensor

import neve
from neve.compat.inference import for_inference


class FusedRMSNormGated(torch.nn.Module):
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.activation = eps, activation
        ones = torch.ones(hidden_size, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(ones) if elementwise_affine else None

    def forward(self, x: Tensor, g: Tensor) -> Tensor:
        kind = "silu" if self.activation == "swish" else self.activation
        out: Tensor = for_inference(neve.gated_rms_norm)(x, g, self.weight, kind=kind, eps=self.eps)
        return out
