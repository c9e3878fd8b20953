"""The cases of a whole model's step, and of its layers alone. Needs no torch."""

import dataclasses
from typing import Any

from neve.bench.gemm_cases import Side

WEIGHTS = {"bfloat16": Side(), "FP8": Side("fp8", (1, -1)), "INT4": Side("int4", (1, 128))}


@dataclasses.dataclass(frozen=True)
class ModelCase:
    """By default the sizes are Llama-3-8B's."""

    name: str
    requests: int
    queries: int
    context: int
    """The keys of each request, counting those of its queries."""
    layers: int = 32
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 128256
    """With 0, only the layers run."""
    normalizes_heads: bool = False
    experts: int = 0
    top_k: int = 0
    w: Side = WEIGHTS["bfloat16"]
    input_sets: int = 1
    after_plain_kernel: bool = False

    @property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        experts = (self.experts,) * (self.experts > 0)
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            "output": (self.hidden, self.heads * self.head_dim),
            "gate_up": (*experts, 2 * self.intermediate, self.hidden),
            "down": (*experts, self.hidden, self.intermediate),
        }

    @property
    def bytes(self) -> int:
        """One read of the weights and of the cache."""
        cached = 4 * self.requests * self.context * self.kv_heads * self.head_dim
        layer = sum(map(self.bytes_of, self.matrices)) + 2 * self.experts * self.hidden + cached
        return round(self.layers * layer + 2 * self.vocabulary * self.hidden)

    def bytes_of(self, matrix: str) -> float:
        """With its scales, which are float32. Of experts, those that tokens reach if they choose at random."""
        *experts, features, depth = self.matrices[matrix]
        tokens = self.requests * self.queries
        reached = self.experts * (1 - (1 - self.top_k / self.experts) ** tokens) if experts else 1
        return reached * features * {None: 2 * depth, "fp8": depth + 4, "int4": depth // 2 + depth // 32}[self.w.format]


def with_weights(model: ModelCase, kind: str, requests: int, **sizes: Any) -> ModelCase:
    name = f"{model.name}, {kind}, batch {requests}"
    return dataclasses.replace(model, name=name, requests=requests, w=WEIGHTS[kind], **sizes)


_LLAMA = ModelCase("Llama-3-8B", 1, 1, 1024, vocabulary=0)
_QWEN = dataclasses.replace(_LLAMA, hidden=2048, normalizes_heads=True)
MODELS = (
    _LLAMA,
    dataclasses.replace(_QWEN, name="Qwen3-1.7B", layers=28, intermediate=6144, heads=16),
    dataclasses.replace(_QWEN, name="Qwen3-30B-A3B", layers=16, intermediate=768, kv_heads=4, experts=128, top_k=8),
)

SUITES = {
    "model": (
        *(ModelCase(f"decode, batch {requests}", requests, 1, 2048) for requests in (1, 16, 128)),
        ModelCase("prefill, 8192 tokens", 1, 8192, 8192),
    ),
    "step": tuple(with_weights(model, kind, requests) for model in MODELS for kind in WEIGHTS for requests in (1, 16)),
}
