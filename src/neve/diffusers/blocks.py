"""Which blocks have a fused forward, and when a call may take it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module
from torch.utils import _pytree as pytree

import neve
from neve.diffusers import flux, ltx2, wan
from neve.nn.serving import are_for_inference, needs_gradients, own_class


class _Known(NamedTuple):
    forward: Callable[..., Any]
    processors: tuple[str, ...]
    settings: str
    """Those of its constructor. One that a later diffusers adds could change what the block computes."""


_FLUX = ("FluxAttnProcessor",)
_BLOCKS = {
    "WanTransformerBlock": _Known(
        wan.forward, ("WanAttnProcessor",), "dim ffn_dim num_heads qk_norm cross_attn_norm eps added_kv_proj_dim"
    ),
    "FluxTransformerBlock": _Known(flux.forward, _FLUX, "dim num_attention_heads attention_head_dim qk_norm eps"),
    "FluxSingleTransformerBlock": _Known(
        flux.forward_of_single, _FLUX, "dim num_attention_heads attention_head_dim mlp_ratio"
    ),
    "LTX2VideoTransformerBlock": _Known(
        ltx2.forward,
        ("LTX2AudioVideoAttnProcessor", "LTX2PerturbedAttnProcessor"),
        "dim num_attention_heads attention_head_dim cross_attention_dim audio_dim audio_num_attention_heads "
        "audio_attention_head_dim audio_cross_attention_dim video_gated_attn video_cross_attn_adaln audio_gated_attn "
        "audio_cross_attn_adaln qk_norm activation_fn attention_bias attention_out_bias eps elementwise_affine "
        "rope_type perturbed_attn ff_bias audio_ff_bias",
    ),
}
# Other models copy these blocks' names, and change them.
_FILES = tuple(f"diffusers.models.transformers.transformer_{name}" for name in ("wan", "flux", "ltx2"))


@dataclass(frozen=True)
class FusedBlock:
    kind: str

    @classmethod
    def of(cls, block: torch.nn.Module) -> "FusedBlock":
        """Raises `UnsupportedError` with the reason, unless neve knows the block as it is now."""
        own = own_class(block)
        if own.__name__ not in _BLOCKS or not _is_unpatched(own, own.forward):
            raise neve.UnsupportedError("it is not a block of Wan, Flux or LTX-2")
        known = _BLOCKS[own.__name__]
        arguments = _arguments_of(own.forward) == _arguments_of(known.forward)
        if not arguments or not set(_arguments_of(own.__init__)) <= set(known.settings.split()):
            raise neve.UnsupportedError("this release of diffusers gives it other arguments")
        if "forward" in vars(block):
            raise neve.UnsupportedError("its forward has been replaced")
        (fused := cls(own.__name__))._check_layers(block)
        return fused

    def __call__(self, block: Any, *arguments: Any, **options: Any) -> Any:
        hidden_states = arguments[0] if arguments else options.get("hidden_states")
        if not are_for_inference(hidden_states):
            return NotImplemented
        if torch.is_grad_enabled() and needs_gradients(*pytree.tree_leaves((arguments, options)), *block.parameters()):
            return NotImplemented
        try:
            self._check_layers(block)
            return _BLOCKS[self.kind].forward(block, *arguments, **options)
        except neve.UnsupportedError:  # Nothing has been written to the inputs.
            return NotImplemented

    def _check_layers(self, block: torch.nn.Module) -> None:
        """A fused block does the work of many of its layers without calling them."""
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            raise neve.UnsupportedError("all layers have hooks")
        for layer in block.modules():
            if layer is not block and (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)):
                raise neve.UnsupportedError("its layers have hooks")
            if isinstance(layer, torch.nn.Dropout) and layer.training and layer.p:
                raise neve.UnsupportedError("it has dropout")
            if getattr(layer, "fused_projections", False):
                raise neve.UnsupportedError("its projections are fused")
            if (processor := getattr(layer, "processor", None)) is not None:
                kind = type(processor)
                if kind.__name__ not in _BLOCKS[self.kind].processors or not _is_unpatched(kind, kind.__call__):
                    raise neve.UnsupportedError(f"its attention's processor is {kind.__name__}")


def _is_unpatched(kind: type, method: Any) -> bool:
    return kind.__module__ in _FILES and method.__globals__["__name__"] == kind.__module__


def _arguments_of(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]
