"""Reads Llama, Qwen3 and Qwen3-MoE into the decoder of neve/bench/decoder.py. transformers only loads them."""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.bench.decoder import PER_ROW, Decoder, Layer, Matrix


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


def decoder_of(checkpoint: Any, device: torch.device | str, *, fp8: bool = False) -> Decoder:
    """With `fp8` the layers' matrices, and the prompts that meet the dense ones, have a scale for each row."""
    check_served(config := checkpoint.config)

    def tensor(*parts: Tensor) -> Tensor:
        return torch.cat([part.detach().to(device) for part in parts])

    def matrix(*parts: Tensor) -> Matrix:
        return neve.quantize(tensor(*parts), "fp8", block=PER_ROW) if fp8 else tensor(*parts)

    def layer_of(layer: Any) -> Layer:
        attention, mlp = layer.self_attn, layer.mlp
        optional: dict[str, Tensor] = {}
        if hasattr(attention, "q_norm"):
            optional |= {"q_norm": attention.q_norm.weight, "k_norm": attention.k_norm.weight}
        if hasattr(mlp, "experts"):
            optional["router"], gate_up, down = mlp.gate.weight, [mlp.experts.gate_up_proj], mlp.experts.down_proj
        else:
            gate_up, down = [mlp.gate_proj.weight, mlp.up_proj.weight], mlp.down_proj.weight
        return Layer(
            attention_norm=tensor(layer.input_layernorm.weight),
            qkv=matrix(attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight),
            output=matrix(attention.o_proj.weight),
            mlp_norm=tensor(layer.post_attention_layernorm.weight),
            gate_up=matrix(*gate_up),
            down=matrix(down),
            **{name: tensor(weight) for name, weight in optional.items()},
        )

    body = checkpoint.model
    embedding, rotary = tensor(body.embed_tokens.weight), body.rotary_emb
    angles = torch.arange(config.max_position_embeddings)[:, None] * rotary.inv_freq.double().cpu()
    return Decoder(
        embedding=embedding,
        layers=[layer_of(layer) for layer in body.layers],
        norm=tensor(body.norm.weight),
        head=embedding if checkpoint.lm_head.weight is body.embed_tokens.weight else tensor(checkpoint.lm_head.weight),
        cos=tensor(angles.cos().float() * rotary.attention_scaling),
        sin=tensor(angles.sin().float() * rotary.attention_scaling),
        kv_heads=config.num_key_value_heads,
        eps=config.rms_norm_eps,
        top_k=getattr(config, "num_experts_per_tok", 0),
        renormalizes=getattr(config, "norm_topk_prob", True),
        fp8_prompts=fp8,
    )
