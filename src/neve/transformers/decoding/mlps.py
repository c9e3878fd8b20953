"""The second half of a fused block: a gated MLP, or a router and its experts, from the norm to the residual sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import neve
from neve.nn.experts import QuantizedExperts
from neve.nn.joining import Matrix, join
from neve.nn.recognition import is_experts
from neve.nn.serving import served_forward
from neve.transformers.decoding.projection import Norms, Projection
from neve.transformers.feed_forward import GatedMlp, prepared_experts
from neve.transformers.references import first_alike

# By each reference: the names of its router, its shared expert and that one's gate.
_MIXTURES = {
    "qwen3_moe.Qwen3MoeSparseMoeBlock": ("gate", None, None),
    "mixtral.MixtralSparseMoeBlock": ("gate", None, None),
    "gpt_oss.GptOssMLP": ("router", None, None),
    "qwen2_moe.Qwen2MoeSparseMoeBlock": ("gate", "shared_expert", "shared_expert_gate"),
    "qwen3_5_moe.Qwen3_5MoeSparseMoeBlock": ("gate", "shared_expert", "shared_expert_gate"),
    "deepseek_v3.DeepseekV3MoE": ("gate", "shared_experts", None),
}
# By each reference: its options for `moe_route`.
_ROUTERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "qwen3_moe.Qwen3MoeTopKRouter": lambda router: {"renormalize": bool(router.norm_topk_prob)},
    "qwen3_5_moe.Qwen3_5MoeTopKRouter": lambda router: {},
    "mixtral.MixtralTopKRouter": lambda router: {},
    "gpt_oss.GptOssTopKRouter": lambda router: {},
    "deepseek_v3.DeepseekV3TopkRouter": lambda router: {
        "score": "sigmoid",
        "renormalize": bool(router.norm_topk_prob),
        "bias": router.e_score_correction_bias,
        "groups": router.num_group,
        "top_groups": router.topk_group,
        "scale": router.routed_scaling_factor,
    },
}


class FusedMlp:
    description = "MLP"

    def __init__(self, layer: Any) -> None:
        if not isinstance(mlp := served_forward(layer), GatedMlp):
            raise neve.UnsupportedError("its MLP is not like Llama's")
        self._up, self._kind = Projection(*(getattr(layer, name) for name in mlp.projections)), mlp.kind
        self._down = Projection(layer.down_proj)

    def __call__(self, residual: Tensor, norms: Norms) -> None:
        self._down.add_to(residual, self._up(residual, norms.before, self._kind), norms.after)

    def without_residual(self, x: Tensor) -> Tensor:
        return self._down(self._up(x, activation=self._kind))


class FusedExperts:
    description = "experts"

    def __init__(self, layer: Any) -> None:
        if (reference := first_alike(layer, _MIXTURES)) is None:
            raise neve.UnsupportedError("its experts are not laid out like Qwen's or DeepSeek's")
        parts: list[Any] = [name and getattr(layer, name) for name in _MIXTURES[reference]]
        router, shared, shared_gate = parts
        experts: Any = layer.experts
        if type(experts) is not QuantizedExperts:
            experts = prepared_experts(experts) if is_experts(experts) else None
        elif experts.up.column_order is not None:
            experts = None
        if (kind := first_alike(router, _ROUTERS)) is None or experts is None:
            raise neve.UnsupportedError("its router or its experts are of another kind")
        self._experts, self._routing = experts, {"top_k": router.top_k, **_ROUTERS[kind](router)}
        self._shared = shared and FusedMlp(shared)
        self._count, self._shared_gate = len(router.weight), shared_gate
        self._router = Matrix(router.weight, router.bias if kind.startswith("gpt_oss") else None)
        # The shared expert's gate is one more row of the router's product.
        if shared_gate is not None and isinstance(joined := join([self._router, shared_gate]), Matrix):
            self._router, self._shared_gate = joined, None

    def __call__(self, residual: Tensor, norms: Norms) -> None:
        (weight, bias), norm = self._router, norms.before
        if weight.dtype == residual.dtype:
            logits, x = neve.norm_linear(
                residual, norm.weight, weight, **norm.options, bias=bias, out_dtype=torch.float32,
                return_normalized=True,
            )  # fmt: skip
        else:  # DeepSeek's router may be kept in float32.
            assert isinstance(weight, Tensor)
            x = norm(residual)
            logits = torch.nn.functional.linear(x.to(weight.dtype), weight, bias)
        gate = self._shared_gate(x) if self._shared_gate else logits[:, -1] if logits.shape[1] > self._count else None
        weights, ids = neve.moe_route(logits[:, : self._count], **self._routing)
        shared = self._shared and self._shared.without_residual(x)
        self._experts.mix(x, ids, weights, shared=shared, shared_gate=gate, residual=residual, out=residual)
