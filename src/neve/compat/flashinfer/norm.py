"""`flashinfer.norm`"""

from torch import Tensor

import neve


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
) -> Tensor:
    return neve.rms_norm(input, weight, eps=eps, out=out)


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return neve.rms_norm(input, weight, eps=eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    neve.add_rms_norm_(input, residual, weight, eps=eps, out=input)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    neve.add_rms_norm_(input, residual, weight, eps=eps, weight_offset=1.0, out=input)
