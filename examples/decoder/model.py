"""Llama, Qwen3 and Qwen3-MoE on neve's operators. transformers only reads the checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import neve

PAGE_SIZE = 16
_PER_ROW = (1, -1)
Matrix = Tensor | neve.Quantized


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


def check_served(config: Any) -> None:
    if config.model_type not in ("llama", "qwen3", "qwen3_moe"):
        raise neve.UnsupportedError(f"this decoder is for Llama, Qwen3 and Qwen3-MoE, not {config.model_type}")
    unserved = {
        "biases": config.attention_bias or getattr(config, "mlp_bias", False),
        "sliding windows": getattr(config, "sliding_window", None),
        "quantised checkpoints": getattr(config, "quantization_config", None),
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "RoPE that changes with the length": config.rope_parameters["rope_type"] in ("dynamic", "longrope"),
    }
    for what, is_needed in unserved.items():
        if is_needed:
            raise neve.UnsupportedError(f"this decoder does not serve {what}")


class Decoder:
    """With `fp8` the layers' matrices, and the activations that meet the dense ones, have a scale for each row."""

    def __init__(self, checkpoint: Any, device: torch.device | str, *, fp8: bool = False) -> None:
        check_served(checkpoint.config)
        self.config, self.device, self.fp8, body = checkpoint.config, torch.device(device), fp8, checkpoint.model
        self.head_dim = body.layers[0].self_attn.head_dim
        self.embedding, self.norm = self._tensor(body.embed_tokens.weight), self._tensor(body.norm.weight)
        is_tied = checkpoint.lm_head.weight is body.embed_tokens.weight
        self.head = self.embedding if is_tied else self._tensor(checkpoint.lm_head.weight)
        self.layers = [self._layer(layer) for layer in body.layers]
        angles = torch.arange(self.config.max_position_embeddings)[:, None] * body.rotary_emb.inv_freq.double().cpu()
        self.cos, self.sin = (
            self._tensor(x.float() * body.rotary_emb.attention_scaling) for x in (angles.cos(), angles.sin())
        )

    def new_cache(self, pages: int) -> Tensor:
        shape = len(self.layers), 2, pages, PAGE_SIZE, self.config.num_key_value_heads, self.head_dim
        return self.embedding.new_empty(shape)

    def __call__(self, batch: Batch, cache: Tensor) -> Tensor:
        """The logits after each request's last token."""
        eps, kv_heads, dtype = self.config.rms_norm_eps, self.config.num_key_value_heads, self.embedding.dtype
        # The norms and the activation then write FP8 themselves.
        for_matrix: dict[str, Any] = {"quant": "fp8", "quant_block": _PER_ROW} if self.fp8 else {}
        residual, x = self.embedding[batch.tokens], None
        for layer, (k_cache, v_cache) in zip(self.layers, cache, strict=True):
            if x is None:
                x = neve.rms_norm(residual, layer.attention_norm, eps=eps, **for_matrix)
            else:
                x = neve.add_rms_norm_(x, residual, layer.attention_norm, eps=eps, **for_matrix)
            heads = neve.linear(x, layer.qkv, out_dtype=dtype).view(len(residual), -1, self.head_dim)
            q, k, v = heads.split([self.config.num_attention_heads, kv_heads, kv_heads], 1)
            neve.rope_append_kv_(
                q, k, v, self.cos, self.sin, batch.positions, k_cache, v_cache, batch.slots,
                q_weight=layer.q_norm, k_weight=layer.k_norm, eps=eps,
            )  # fmt: skip
            x = neve.paged_attention(q, k_cache, v_cache, batch.page_table, batch.kv_lens, q_offsets=batch.q_offsets)
            x = neve.linear(self._matrix(x.flatten(1)), layer.output, out_dtype=dtype)

            if layer.router is None:
                x = neve.add_rms_norm_(x, residual, layer.mlp_norm, eps=eps, **for_matrix)
                x = neve.activation(neve.linear(x, layer.gate_up, out_dtype=dtype), "silu", gated=True, **for_matrix)
                x = neve.linear(x, layer.down, out_dtype=dtype)
            else:
                x = neve.add_rms_norm_(x, residual, layer.mlp_norm, eps=eps)
                scores = neve.linear(x, layer.router, out_dtype=torch.float32)
                choice = neve.moe_route(scores, self.config.num_experts_per_tok, renormalize=self.config.norm_topk_prob)
                x = neve.moe(x, layer.gate_up, layer.down, *choice)

        assert x is not None
        if batch.q_offsets is not None:
            last_rows = batch.q_offsets[1:] - 1
            x, residual = x[last_rows], residual[last_rows]
        return neve.linear(neve.add_rms_norm_(x, residual, self.norm, eps=eps), self.head)

    def _tensor(self, *parts: Tensor) -> Tensor:
        return torch.cat([part.detach().to(self.device) for part in parts])

    def _matrix(self, x: Tensor) -> Matrix:
        return neve.quantize(x, "fp8", block=_PER_ROW) if self.fp8 else x

    def _layer(self, layer: Any) -> Layer:
        attention, mlp = layer.self_attn, layer.mlp
        optional: dict[str, Tensor] = {}
        if hasattr(attention, "q_norm"):
            optional |= {"q_norm": attention.q_norm.weight, "k_norm": attention.k_norm.weight}
        if hasattr(mlp, "experts"):
            optional["router"], gate_up, down = mlp.gate.weight, [mlp.experts.gate_up_proj], mlp.experts.down_proj
        else:
            gate_up, down = [mlp.gate_proj.weight, mlp.up_proj.weight], mlp.down_proj.weight
        return Layer(
            attention_norm=self._tensor(layer.input_layernorm.weight),
            qkv=self._matrix(self._tensor(attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight)),
            output=self._matrix(self._tensor(attention.o_proj.weight)),
            mlp_norm=self._tensor(layer.post_attention_layernorm.weight),
            gate_up=self._matrix(self._tensor(*gate_up)),
            down=self._matrix(self._tensor(down)),
            **{name: self._tensor(weight) for name, weight in optional.items()},
        )
