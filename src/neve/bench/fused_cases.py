"""The fused operators' cases, which are timed beside their own parts. Needs no torch."""

from dataclasses import dataclass

from neve.bench.model_cases import MODELS, WEIGHTS, ModelCase, with_weights


@dataclass(frozen=True)
class FusedCase:
    name: str
    matrix: str
    """Its name in the layer, which tells the operator."""
    layer: ModelCase
    """One layer, with a request for each token."""
    input_sets: int | None = None
    after_plain_kernel: bool = False

    @property
    def bytes(self) -> int:
        """One read of the weights."""
        matrices = ("gate_up", "down") if self.layer.experts else (self.matrix,)
        return round(sum(map(self.layer.bytes_of, matrices)))


_LLAMA, _QWEN, _EXPERTS = MODELS
_OPERATORS = (
    ("project_qkv_", _LLAMA, "qkv"),
    ("project_qkv_", _QWEN, "qkv"),
    ("norm_linear", _LLAMA, "gate_up"),
    ("add_linear_", _LLAMA, "down"),
    ("add_linear_", _QWEN, "output"),
    ("moe", _EXPERTS, "down"),
)

SUITES = {
    "fused": tuple(
        FusedCase(f"{operator}, {model.name}, {kind}, {tokens}", matrix, with_weights(model, kind, tokens, layers=1))
        for operator, model, matrix in _OPERATORS
        for kind in WEIGHTS
        for tokens in (1, 4, 16, 256)
    )
}
