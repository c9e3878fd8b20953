"""Tiny models of the families that people run, in sizes that the kernels of a GPU take."""

from typing import NamedTuple

import pytest
import torch
import transformers

from tests.support import tiny_models


class Family(NamedTuple):
    settings: dict
    operators: str
    """Some that must run."""
    is_recorded: bool = True


_WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.08}
_HEADS = {**_WIDE, "head_dim": 64, "num_key_value_heads": 2}
_EXPERTS = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_DELTA = {**_HEADS, **_HYBRID, "linear_num_key_heads": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_LATENT = {**_WIDE, **_EXPERTS, "qk_rope_head_dim": 32, "head_dim": 32, "qk_nope_head_dim": 32, "qk_head_dim": 64}
_SPARSE = {**_LATENT, "index_head_dim": 64}
_MAMBA = {**_HEADS, "mamba_d_head": 64, "mamba_d_state": 64}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}}
_DENSE = "rms_norm rope attention project_qkv paged_attention norm_linear add_linear"
_MIXED = "rms_norm rope attention project_qkv paged_attention moe_route moe"
_RECURRENT = "gated_delta_rule causal_conv gated_rms_norm"
FAMILIES = {
    "llama": Family(_HEADS, f"{_DENSE} gated_rms_norm"),
    "mistral": Family(_HEADS, _DENSE),
    "qwen2": Family(_HEADS, _DENSE),
    "qwen3": Family(_HEADS, _DENSE),
    "phi3": Family({**_WIDE, "num_attention_heads": 2, "num_key_value_heads": 1}, f"{_DENSE} activation"),
    "gemma2": Family({**_HEADS, **_WINDOWS, "attn_logit_softcapping": 1.0}, "project_qkv paged_attention activation"),
    "gemma3": Family({**_HEADS, **_WINDOWS}, "project_qkv paged_attention activation"),
    "gemma4_text": Family(
        {**_HEADS, **_WINDOWS, "per_layer_config": {1: {"head_dim": 128}, 3: {"head_dim": 128}}},
        "rms_norm attention paged_attention",
    ),
    "qwen2_5_vl": Family({**_HEADS, **_AXES, "num_attention_heads": 2}, "rms_norm attention paged_attention"),
    "qwen3_vl": Family({**_HEADS, **_AXES}, _DENSE),
    "qwen3_moe": Family({**_HEADS, **_EXPERTS}, _MIXED),
    "qwen2_moe": Family({**_HEADS, **_EXPERTS}, _MIXED),
    "mixtral": Family(_HEADS, _MIXED),
    "gpt_oss": Family({**_HEADS, **_WINDOWS}, _MIXED),
    "glm4_moe": Family({**_HEADS, **_EXPERTS, "use_qk_norm": True, "attention_bias": True}, _MIXED),
    "minimax_m2": Family(_HEADS, "rms_norm rope attention paged_attention moe"),
    "qwen3_5_text": Family(_DELTA, f"{_RECURRENT} conv_delta_rule rope_append_kv"),
    "qwen3_5_moe": Family({**_DELTA, **_EXPERTS}, f"{_RECURRENT} conv_delta_rule moe_route moe"),
    "qwen3_next": Family({**_DELTA, **_EXPERTS}, f"{_RECURRENT} conv_delta_rule moe_route moe"),
    "deepseek_v3": Family({**_LATENT, "n_routed_experts": 8, "n_group": 2}, "attention paged_attention moe_route moe"),
    "glm4_moe_lite": Family(_LATENT, "attention paged_attention moe_route moe"),
    "mistral4": Family({**_LATENT, "head_dim": 64}, "attention paged_attention moe"),
    "kimi_linear": Family(
        {**_LATENT, **_HYBRID, "linear_head_dim": 64, "num_experts_per_token": 2}, f"{_RECURRENT} paged_attention moe"
    ),
    "nemotron_h": Family({**_HEADS, **_EXPERTS}, "selective_scan causal_conv gated_rms_norm paged_attention moe"),
    "granitemoehybrid": Family({**_MAMBA, **_HYBRID}, "selective_scan causal_conv attention moe"),
    "falcon_h1": Family({**_MAMBA, "mamba_d_ssm": 256}, "selective_scan causal_conv attention", False),
    "deepseek_v32": Family(_SPARSE, "rms_norm attention moe", False),
    "glm_moe_dsa": Family(_SPARSE, "rms_norm attention moe", False),
    "mistral_large4": Family({**_SPARSE, "kv_source_layers": [0, 1, 2, 3]}, "rms_norm attention moe", False),
    "glm5_next": Family({**_WIDE, **_EXPERTS, **_HYBRID, "index_kpool": 4}, f"{_RECURRENT} attention moe", False),
    "qwen4_text": Family(_WIDE, f"{_RECURRENT} attention", False),
    "deepseek_v4": Family({**_WIDE, **_EXPERTS}, "rms_norm moe", False),
    "minimax_m3_vl_text": Family(_HEADS, "rms_norm moe", False),
}


def build(model_type, chooses_experts=True, **settings):
    """In float32 and with eager attention, with values that bfloat16 holds.

    Unless it `chooses_experts`, each token takes them all, so that rounding cannot change a choice.
    """
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    config = tiny_models.tiny_config(model_type, **FAMILIES[model_type].settings | settings)
    text = config.get_text_config()
    count = next(
        filter(None, (getattr(text, name, 0) for name in ("n_routed_experts", "num_local_experts", "num_experts"))), 0
    )
    if count and not chooses_experts:
        for name in vars(text).keys() & {"num_experts_per_tok", "num_experts_per_token", "topk_group"}:
            setattr(text, name, getattr(text, "n_group", 1) if name == "topk_group" else count)
    auto = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForPreTraining if model_type == "mistral4" else auto
    model = tiny_models.build(config, "eager", auto)
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        # Their initial values are zeros or ones, which would hide a mistake, or make heads forget at once.
        if name.endswith(("A_log", "dt_bias")):
            torch.nn.init.uniform_(weight, -3, 0)
        elif "conv1d" in name or name.endswith(("sinks", "gate.weight", "router.weight")):
            torch.nn.init.normal_(weight, std=0.5)
        elif name.endswith("bias") or ("norm" in name and name.endswith("weight")):
            weight.data += torch.randn_like(weight) / 8
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


def in_bfloat16(model, device):
    """As `from_pretrained` has it, with the rotary frequencies in float32."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model.to(device)
