"""The forward pass of Llama, Qwen3 and Qwen3-MoE, on neve's public operators alone.

`examples/decoder` generates text with it, and the suites `model` and `step` time it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import neve

PAGE_SIZE = 16
PER_ROW = (1, -1)
Matrix = Tensor | neve.Quantized

_AS_FP8: dict[str, Any] = {"quant": "fp8", "quant_block": PER_ROW}
# Up to so many tokens only the weights' bytes count, and quantising the activations would cost launches.
_FEW_TOKENS = 16


@dataclass(frozen=True)
class Batch:
    """The new tokens of all requests, end to end."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    kv_lens: Tensor
    page_table: Tensor
    q_offsets: Tensor | None = None
    """None if each request has one token."""


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    router: Tensor | None = None
    """With one, `gate_up` and `down` hold a matrix for each expert."""


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    layers: Sequence[Layer]
    norm: Tensor
    head: Tensor
    cos: Tensor
    sin: Tensor
    kv_heads: int
    eps: float
    top_k: int = 0
    renormalizes: bool = True
    """Whether the weights of a token's `top_k` experts add up to 1."""
    fp8_prompts: bool = False
    """Whether many tokens meet the dense matrices in FP8, which those must then be in too."""

    def new_cache(self, pages: int) -> Tensor:
        return self.embedding.new_empty(len(self.layers), 2, pages, PAGE_SIZE, self.kv_heads, 2 * self.cos.shape[1])

    def __call__(self, batch: Batch, cache: Tensor) -> Tensor:
        """The logits after each request's last token."""
        residual = self.run_layers(self.embedding[batch.tokens], batch, cache)
        if batch.q_offsets is not None:
            residual = residual[batch.q_offsets[1:] - 1]
        return neve.norm_linear(residual, self.norm, self.head, eps=self.eps)

    def run_layers(self, residual: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Updates the residual in place. For a few tokens, a dense layer is attention and four launches."""
        in_fp8 = self.fp8_prompts and len(residual) > _FEW_TOKENS
        for layer, (k_cache, v_cache) in zip(self.layers, cache, strict=True):
            q = self._project(
                residual, layer, (self.cos, self.sin, batch.positions, k_cache, v_cache, batch.slots), in_fp8
            )
            x = neve.paged_attention(q, k_cache, v_cache, batch.page_table, batch.kv_lens, q_offsets=batch.q_offsets)
            x = x.flatten(1)
            neve.add_linear_(residual, neve.quantize(x, "fp8", block=PER_ROW) if in_fp8 else x, layer.output)
            if layer.router is None:
                neve.add_linear_(residual, self._activate(residual, layer, in_fp8), layer.down)
                continue
            scores, x = neve.norm_linear(
                residual, layer.mlp_norm, layer.router, eps=self.eps, out_dtype=torch.float32, return_normalized=True
            )
            choices = neve.moe_route(scores, self.top_k, renormalize=self.renormalizes)
            neve.moe(x, layer.gate_up, layer.down, *choices, residual=residual, out=residual)
        return residual

    def _project(self, residual: Tensor, layer: Layer, places: Sequence[Tensor], in_fp8: bool) -> Tensor:
        """Returns q, and appends k and v to the cache."""
        norms: dict[str, Any] = {"q_weight": layer.q_norm, "k_weight": layer.k_norm, "eps": self.eps}
        if not in_fp8:
            return neve.project_qkv_(residual, layer.attention_norm, layer.qkv, *places, **norms)[0]
        x = neve.rms_norm(residual, layer.attention_norm, eps=self.eps, **_AS_FP8)
        heads = neve.linear(x, layer.qkv, out_dtype=residual.dtype).unflatten(1, (-1, 2 * self.cos.shape[1]))
        q, k, v = torch.tensor_split(heads, [-2 * self.kv_heads, -self.kv_heads], 1)
        neve.rope_append_kv_(q, k, v, *places, **norms)
        return q

    def _activate(self, residual: Tensor, layer: Layer, in_fp8: bool) -> Matrix:
        if not in_fp8:
            return neve.norm_linear(residual, layer.mlp_norm, layer.gate_up, eps=self.eps, activation="silu")
        x = neve.rms_norm(residual, layer.mlp_norm, eps=self.eps, **_AS_FP8)
        hidden: Matrix = neve.activation(
            neve.linear(x, layer.gate_up, out_dtype=residual.dtype), "silu", gated=True, **_AS_FP8
        )
        return hidden
