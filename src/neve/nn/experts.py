"""A layer of experts with quantised weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from neve.nn.weights import QuantizedWeights
from neve.ops.moe.moe import moe
from neve.ops.quant.quantize import quantize
from neve.runtime.tensors import follow_autocast


class Activation(NamedTuple):
    """What lies between an expert's two products, as `moe`'s keywords."""

    activation: str
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None


class QuantizedExperts(torch.nn.Module):
    """It is called as transformers' experts are. `up` alone says how tokens are quantised, and may have an order."""

    def __init__(self, up: QuantizedWeights, down: QuantizedWeights, activation: Activation) -> None:
        super().__init__()
        self.up, self.down, self.activation, self.num_experts = up, down, activation, len(up.data)
        # A call with no tokens checks the weights.
        x, choices = up.data.new_empty(0, up.in_features, dtype=torch.bfloat16), up.data.new_empty(0, 1)
        self(x, choices.int(), choices.float())

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, orders = follow_autocast(hidden_states).contiguous(), self.up.column_order
        if orders is None:
            return self.mix(x, top_k_index, top_k_weights)
        # Each expert reads the columns in an order of its own, so each choice becomes a token.
        columns = orders[top_k_index.clamp(0, self.num_experts - 1)]
        chosen = x[:, None].expand(columns.shape).gather(-1, columns.long())
        results = self.mix(chosen.flatten(0, 1), top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1))
        return results.view(columns.shape).sum(1)

    def extra_repr(self) -> str:
        return f"experts={self.num_experts}, {self.activation}"

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor | None = None, **options: Any) -> Tensor:
        """`moe`, with any more of its keywords. x's columns are in the weights' order."""
        up, down = self.up, self.down
        tokens = x if up.activations is None else quantize(x, up.activations, block=up.activation_block)
        return moe(
            tokens, up.weight, down.weight, weights, ids, up_bias=up.bias, down_bias=down.bias,
            out=x.new_empty(len(x), down.out_features) if out is None else out, **self.activation._asdict(), **options,
        )  # fmt: skip
