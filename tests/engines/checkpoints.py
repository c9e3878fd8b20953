"""Small checkpoints with random weights, in the forms that real ones are published in."""

import json
import re

import safetensors.torch
import torch
import transformers

VOCABULARY, EXPERTS = 2000, 16
_SIZES = {
    "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 8,
    "num_key_value_heads": 2, "head_dim": 128, "vocab_size": VOCABULARY, "max_position_embeddings": 2048,
    "rope_theta": 10000.0, "rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": False,
    "torch_dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip
_EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 4, "norm_topk_prob": True}
_LATENTS = {
    "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128,
}  # fmt: skip
# vLLM's blocks grow with a state, and must stay within a chunk of a prompt.
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"], "full_attention_interval": 2,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4, "partial_rotary_factor": 0.25,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25},
}  # fmt: skip
_ARCHITECTURES = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "head_dim": 64},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"]},
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": EXPERTS, **_EXPERTS},
    "gemma2": {
        "architectures": ["Gemma2ForCausalLM"], "sliding_window": 100, "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 30.0, "query_pre_attn_scalar": 100, "tie_word_embeddings": True,
        "hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh",
    },
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"], "head_dim": 64, "intermediate_size": 256, "sliding_window": 100,
        "num_local_experts": EXPERTS, "num_experts_per_tok": 4, "swiglu_limit": 7.0, "attention_bias": True,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024, "beta_fast": 32.0,
            "beta_slow": 1.0, "truncate": False,
        },
    },
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"], "q_lora_rank": 256, "n_routed_experts": EXPERTS,
        "n_shared_experts": 1, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "moe_layer_freq": 1,
        "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc", **_LATENTS, **_EXPERTS,
    },
    "qwen3_next": {
        "architectures": ["Qwen3NextForCausalLM"], "num_experts": EXPERTS, "shared_expert_intermediate_size": 256,
        **_GATED_DELTA, **_EXPERTS,
    },
    "qwen3_5_text": {"architectures": ["Qwen3_5ForCausalLM"], **_GATED_DELTA},
    "kimi_linear": {
        "architectures": ["KimiLinearForCausalLM"], "first_k_dense_replace": 3, "mla_use_nope": True, "pad_token_id": 0,
        "linear_attn_config": {
            "kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 2, "head_dim": 128, "short_conv_kernel_size": 4
        },
        "num_experts": EXPERTS, "rms_norm_eps": 1e-5, **_LATENTS,
    },
    "nemotron_h": {
        "architectures": ["NemotronHForCausalLM"], "hybrid_override_pattern": "M*-M", "num_hidden_layers": 4,
        "mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 128, "chunk_size": 128,
        "n_groups": 2, "mamba_n_groups": 2,
    },
}  # fmt: skip


_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(3)]


def _compressed_tensors(format, weights, tokens=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    if tokens:
        group["input_activations"] = {"symmetric": True, "dynamic": True, "strategy": "token", **tokens}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"0": group},
        "ignore": ["lm_head", *_ROUTERS],
    }


_FP8, _INT8, _BY_ROW = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}, {"strategy": "channel"}
_PLAIN_FP8 = {"quant_method": "fp8", "modules_to_not_convert": _ROUTERS}
_IN_GROUPS = {"bits": 4, "group_size": 128}
# A format's codes, the rows and columns that share a scale, and its entry in the configuration.
_FORMATS = {
    "fp8": (torch.float8_e4m3fn, (1, None), _compressed_tensors("float-quantized", _FP8 | _BY_ROW, _FP8)),
    "fp8_blocks": (
        torch.float8_e4m3fn, (128, 128), _PLAIN_FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    ),
    "fp8_static": (torch.float8_e4m3fn, (1, None), _PLAIN_FP8 | {"activation_scheme": "static"}),
    "int8": (torch.int8, (1, None), _compressed_tensors("int-quantized", _INT8 | _BY_ROW, _INT8)),
    "int4": (
        torch.int4, (1, 128),
        _compressed_tensors("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}),
    ),
    "awq": (torch.int4, (1, 128), {"quant_method": "awq", "version": "gemm", "zero_point": True, **_IN_GROUPS}),
    "gptq": (torch.int4, (1, 128), {"quant_method": "gptq", "sym": True, "desc_act": False, **_IN_GROUPS}),
}  # fmt: skip
_LARGEST_CODES = {torch.float8_e4m3fn: 448, torch.int8: 127, torch.int4: 7}


def write(folder, name):
    """`name` is an architecture and perhaps a format, as in "qwen3-fp8".

    The engine is given "served". "plain" holds the same values for transformers.
    """
    architecture, _, format = name.partition("-")
    config = _config(architecture)
    weights = _random_weights(folder / "plain", config)
    served = {}
    for key, weight in weights.items():
        if format and re.search(r"proj\w*\.weight$", key):
            tensors, weights[key] = _encode(weight, format)
            served |= {key.removesuffix("weight") + last: tensor for last, tensor in tensors.items()}
        else:
            served[key] = weight
    _save(folder / "plain", config, weights)
    _save(folder / "served", config | ({"quantization_config": _FORMATS[format][2]} if format else {}), served)


def write_eagle(folder):
    """The first layer of "llama", on the token's embedding alone. Its guesses are seldom accepted."""
    config, width = _config("llama"), _SIZES["hidden_size"]
    weights = _random_weights(folder / "eagle", config)
    first = {key: x for key, x in weights.items() if re.search(r"layers\.0\.(?!input_layernorm)|embed", key)}
    mixer = {"fc.weight": torch.eye(width, 2 * width, dtype=torch.bfloat16)}
    tensors = {key.removeprefix("model."): x for key, x in first.items()} | mixer
    _save(folder / "eagle", config | {"num_hidden_layers": 1}, tensors)


def rounded_as_tokens(x, name):
    """What a product of this checkpoint makes of its activations."""
    dtype, (_, columns), _ = _FORMATS.get(name.partition("-")[2], (None, (1, None), None))
    if dtype not in (torch.float8_e4m3fn, torch.int8):
        return x
    return _quantize(x.reshape(-1, x.shape[-1]), dtype, (1, columns))[2].view(x.shape).to(x.dtype)


def _config(architecture):
    return _SIZES | {"model_type": architecture} | _ARCHITECTURES[architecture]


def _random_weights(folder, config):
    torch.manual_seed(0)
    _save(folder, config, {})
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    norms_add_one = config["model_type"] in ("gemma2", "qwen3_next", "qwen3_5_text")
    for key, weight in model.state_dict().items():
        if key == "model.norm.weight":
            # With these all near 1, a model whose head is its embedding would repeat its input.
            weight.normal_(-float(norms_add_one), 1)
        elif "norm" in key or key.endswith("bias"):
            weight.normal_(float("norm" in key and (not norms_add_one or "linear_attn" in key)), 0.1)
        elif key.endswith("A_log"):
            # Slow decays, so that a wrong state from the prefix cache still shows many tokens later.
            weight.uniform_(-5, -3)
        elif "embed" in key or "sinks" in key:
            weight.normal_(4 * ("sinks" in key), 1)
        else:
            # Sharp attention and sharp routing, so that a wrong key or expert shows in the tokens.
            gain = 2 if re.search(r"q_proj|q_b_proj|mlp\.gate\.|router|lm_head", key) else 1
            weight.normal_(0, gain * weight.shape[-1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    # transformers saves Kimi's dense layers under the name that its checkpoints have only for experts.
    return {key.replace("block_sparse_moe", "mlp"): x.clone() for key, x in saved.items()}


def _quantize(x, dtype, block):
    """Returns the codes as floats, the scales, and the values that they stand for."""
    rows, columns = block[0], block[1] or x.shape[1]
    blocks = x.float().view(len(x) // rows, rows, x.shape[1] // columns, columns)
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / _LARGEST_CODES[dtype]
    if dtype == torch.int4:
        scale = scale.bfloat16().float()
    codes = (blocks / scale).to(dtype).float() if dtype.is_floating_point else (blocks / scale).round()
    return codes.view(x.shape), scale[:, 0, :, 0], (codes * scale).view(x.shape)


def _encode(weight, format):
    """Returns the checkpoint's tensors by the last part of their names, and the values that they stand for."""
    dtype, block, _ = _FORMATS[format]
    if format == "fp8_static":
        # Engines round weights again if those that they join have different scales.
        codes, scales = (weight * 256).to(dtype), torch.tensor([1 / 256, 1 / 8])
        return {
            "weight": codes,
            "weight_scale": scales[0].clone(),
            "input_scale": scales[1].clone(),
        }, codes.float() / 256
    codes, scale, values = _quantize(weight, dtype, block)
    if dtype != torch.int4:
        return {"weight": codes.to(dtype), "weight_scale" + "_inv" * (format == "fp8_blocks"): scale}, values
    scale = scale.bfloat16()
    if format == "int4":
        tensors = {
            "weight_packed": _packed(codes + 8),
            "weight_scale": scale,
            "weight_shape": torch.tensor(codes.shape),
        }
    elif format == "gptq":
        tensors = {"qweight": _packed(codes + 8).T, "qzeros": _packed(torch.full_like(scale.T, 7)), "scales": scale.T}
        tensors["g_idx"] = torch.arange(codes.shape[1], dtype=torch.int32) // block[1]
    else:
        zeros, order = torch.randint(7, 9, scale.shape), (0, 2, 4, 6, 1, 3, 5, 7)
        codes = codes + zeros.repeat_interleave(block[1], 1)
        tensors = {"qweight": _packed(codes.T, order), "qzeros": _packed(zeros.T, order), "scales": scale.T}
    return tensors, values


def _packed(nibbles, order=range(8)):
    nibbles = nibbles.to(torch.uint8).unflatten(1, (-1, 8))[..., list(order)].flatten(1)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def _save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    contiguous = {key: x.contiguous() for key, x in tensors.items()}
    safetensors.torch.save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
