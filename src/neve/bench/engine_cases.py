"""The cases of a whole engine. Needs no torch."""

from dataclasses import dataclass
from typing import Any

_SHARED = {"head_dim": 128, "max_position_embeddings": 8192, "hidden_act": "silu", "torch_dtype": "bfloat16"}
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
        "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
        "rope_theta": 5e5, **_SHARED,
    },
    "Qwen3-30B-A3B-FP8": {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 48,
        "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": True, "num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 151936,
        "quantization_config": {
            "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
            "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)],
        },
        "rope_theta": 1e6, **_SHARED,
    },
}  # fmt: skip


@dataclass(frozen=True)
class EngineCase:
    """All the requests arrive at once."""

    model: str
    requests: int
    prompt_tokens: int
    new_tokens: int

    @property
    def name(self) -> str:
        return f"{self.model}, {self.requests} x ({self.prompt_tokens} + {self.new_tokens})"


CASES = tuple(EngineCase(model, *load) for model in CONFIGS for load in ((1, 1024, 128), (64, 512, 128)))
