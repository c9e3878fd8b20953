"""`flashinfer.activation`"""

from torch import Tensor

import neve


def silu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    return neve.activation(input, "silu", gated=True, out=out)


def gelu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    return neve.activation(input, "gelu", gated=True, out=out)


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    return neve.activation(input, "gelu_tanh", gated=True, out=out)
