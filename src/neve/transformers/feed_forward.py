"""Runs transformers' gated MLPs and its experts on neve."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import neve
from neve.nn.experts import Activation
from neve.nn.recognition import Experts, find_activation_kind
from neve.nn.serving import are_for_inference
from neve.transformers.references import first_alike

_ACTIVATION = "_neve_activation"
# By each reference: the layers that give gate and up, and the activation.
_MLPS = {"llama.LlamaMLP": (("gate_proj", "up_proj"), "act_fn"), "phi3.Phi3MLP": (("gate_up_proj",), "activation_fn")}


@dataclass(frozen=True)
class GatedMlp:
    """The forward of `down_proj(f(gate) * up)`. It calls the linear layers, which may have hooks or adapters."""

    projections: tuple[str, ...]
    kind: str

    @classmethod
    def of(cls, layer: torch.nn.Module) -> "GatedMlp":
        """Raises `UnsupportedError` with the reason, if the layer is no such MLP."""
        if (reference := first_alike(layer, _MLPS)) is None:
            raise neve.UnsupportedError("it is not a gated MLP like Llama's")
        projections, activation = _MLPS[reference]
        return cls(projections, find_activation_kind(getattr(layer, activation)))

    def __call__(self, layer: Any, *arguments: Any, **options: Any) -> Any:
        if options or len(arguments) != 1 or not are_for_inference(x := arguments[0]) or not 1 <= x.dim() <= 4:
            return NotImplemented
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in layer.parameters()):
            return NotImplemented
        gate, *up = (getattr(layer, name)(x).contiguous() for name in self.projections)
        if not up:
            return layer.down_proj(neve.activation(gate, self.kind, gated=True))
        if self.kind == "silu":
            return layer.down_proj(neve.gated_rms_norm(up[0], gate, normalize=False))
        return layer.down_proj(neve.activation(gate, self.kind).mul_(up[0]))


def prepare_experts(layer: Any) -> None:
    """Raises `UnsupportedError` with the reason, if `mix_experts` must leave the layer to transformers."""
    vars(layer)[_ACTIVATION] = None
    experts = Experts.of(layer)
    weights = [getattr(layer, name) for name in experts.names]
    if getattr(layer, "_is_expert_parallel", False) or any(type(x) is not torch.nn.Parameter for x in weights):
        raise neve.UnsupportedError("its weights are not plain tensors")
    for name, weight in zip(experts.names, weights, strict=True):
        # gpt-oss holds each matrix transposed. Its shape stays, and its rows come to lie as `moe` reads them.
        if layer.is_transposed and experts.weight(name).stride(-1) != 1:
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.mT.contiguous().mT
    vars(layer)[_ACTIVATION] = experts.activation


def prepared_experts(layer: Any) -> Experts | None:
    if _ACTIVATION not in vars(layer) and not torch.compiler.is_compiling():
        try:
            prepare_experts(layer)
        except neve.UnsupportedError:
            return None
    activation: Activation | None = getattr(layer, _ACTIVATION, None)
    return activation and Experts(layer, activation)


def mix_experts(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The function that transformers calls in each layer of experts."""
    from transformers.integrations.moe import grouped_mm_experts_forward

    experts = prepared_experts(layer)
    is_wide = hidden_states.is_cuda and hidden_states.itemsize != 2
    if experts and not is_wide and are_for_inference(hidden_states, *layer._parameters.values()):
        try:
            return experts.mix(hidden_states.contiguous(), top_k_index.contiguous(), top_k_weights.contiguous())
        except (neve.UnsupportedError, ValueError):  # Such as a router that needs a gradient, or an odd width.
            pass
    result: Tensor = grouped_mm_experts_forward(layer, hidden_states, top_k_index, top_k_weights)
    return result
