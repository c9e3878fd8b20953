"""The cases of transformers' `generate`. Needs no torch."""

from typing import Any

from neve.bench.engine_cases import EngineCase

_SHARED = {"head_dim": 128, "num_attention_heads": 32, "tie_word_embeddings": False}
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": {
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
        "num_key_value_heads": 8, "vocab_size": 128256, **_SHARED,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "num_key_value_heads": 4,
        "vocab_size": 151936, **_SHARED,
    },
    "Qwen3.5-9B": {
        "model_type": "qwen3_5_text", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12288,
        "num_key_value_heads": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "vocab_size": 248320,
        **_SHARED, "head_dim": 256, "num_attention_heads": 16,
    },
}  # fmt: skip

CASES = tuple(EngineCase(model, requests, 128, 256) for model in CONFIGS for requests in (1, 16))
