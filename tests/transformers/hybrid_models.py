"""Tiny hybrid models, and as a program their logits with neve in every recurrent layer: hybrid_models.py DEVICE OUT"""

import functools
import sys

import torch
import transformers
from transformers.integrations import hub_kernels

import neve

PROMPT, STEPS = 70, 6
_SIZES = {"vocab_size": 200, "hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.08}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
CONFIGS = {
    "qwen3_5_text": {**_LAYERS, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "kimi_linear": {**_LAYERS, "linear_num_heads": 2, "mlp_layer_types": ["dense"] * 3, "kv_lora_rank": 32},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp", "mamba"], "mamba_num_heads": 4, "n_groups": 2},
}


def build(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES, **CONFIGS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        # With their initial values most heads would forget within a few tokens, or never.
        if name.endswith(("A_log", "dt_bias")):
            torch.nn.init.uniform_(weight, -3, 0)
        elif "conv1d" in name or name.endswith(".D"):
            torch.nn.init.normal_(weight, std=0.5)
    return model.bfloat16()


@torch.no_grad()
def logits_of(model):
    """Those of two prompts, and of the steps of decoding after them."""
    tokens = torch.randint(200, (2, PROMPT + STEPS), generator=torch.Generator().manual_seed(0)).to(model.device)
    results = [model(tokens[:, :PROMPT], use_cache=True)]
    for step in tokens[:, PROMPT:].split(1, 1):
        results.append(model(step, past_key_values=results[-1].past_key_values, use_cache=True))
    return torch.cat([result.logits for result in results], 1).float().cpu()


def _gated_norm(module, x, gate):
    options = {"kind": getattr(module, "activation", "silu"), "eps": module.variance_epsilon}
    if hasattr(module, "group_size"):
        options |= {"gate_first": True, "group_size": module.group_size}
    return neve.gated_rms_norm(x.to(gate.dtype), gate, module.weight, **options)


def main(device, path):
    from neve.runtime.operator import OPERATORS, Operator

    # transformers would keep tensors on the CPU from the libraries, whose kernels need a GPU.
    getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()
    calls, call, results = [], Operator.__call__, {}
    Operator.__call__ = lambda operator, record: calls.append(operator.name) or call(operator, record)
    for model_type in CONFIGS:
        model = build(model_type).to(device)
        for module in model.modules():
            if type(module).__name__.endswith("RMSNormGated"):
                module.forward = functools.partial(_gated_norm, module)
        calls.clear()
        results[model_type] = logits_of(model), {name: calls.count(name) for name in OPERATORS if name in calls}
    torch.save(results, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
