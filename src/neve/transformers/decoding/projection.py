"""The linear layers of a fused block, with the norm before them or the residual sum after."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import neve
from neve.nn.joining import as_matrix, join
from neve.nn.norms import Norm
from neve.nn.serving import served_forward


class RmsNorm(NamedTuple):
    weight: Tensor | None
    options: dict[str, Any]

    @classmethod
    def of(cls, layer: Any) -> "RmsNorm":
        norm = served_forward(layer)
        if not isinstance(norm, Norm) or norm.kind:
            raise neve.UnsupportedError("its norms are no RMSNorms")
        return cls(layer._parameters.get("weight"), norm.options(layer))

    def __call__(self, x: Tensor) -> Tensor:
        normalized: Tensor = neve.rms_norm(x, self.weight, **self.options)
        return normalized


class Norms(NamedTuple):
    """Those of half a block. Gemma also normalises a half's result, before the residual sum."""

    before: RmsNorm
    after: RmsNorm | None = None


class Projection:
    """Layers of one input. Those that a fused operator cannot take, such as ones that quantise it, are called."""

    def __init__(self, *layers: Any) -> None:
        joined = join(layers)
        self._layers = layers if joined is None else (joined,)
        self.matrix = None if joined is None else as_matrix(joined)

    def __call__(self, x: Tensor, norm: RmsNorm | None = None, activation: str | None = None) -> Tensor:
        result: Any
        if self.matrix is None:
            x = x if norm is None else norm(x)
            results = [layer(x) for layer in self._layers]
            result = results[0] if len(results) == 1 else torch.cat(results, -1)
            result = result if activation is None else neve.activation(result, activation, gated=True)
        elif norm is None:
            result = neve.linear(x, self.matrix.weight, bias=self.matrix.bias, activation=activation)
        else:
            weight, bias = self.matrix
            result = neve.norm_linear(x, norm.weight, weight, **norm.options, bias=bias, activation=activation)
        assert isinstance(result, Tensor)
        return result

    def add_to(self, residual: Tensor, x: Tensor, then: RmsNorm | None) -> None:
        if then is not None:
            residual += then(self(x))
        elif self.matrix is None:
            residual += self(x)
        else:
            neve.add_linear_(residual, x, self.matrix.weight, bias=self.matrix.bias)
