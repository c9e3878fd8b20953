"""Decoder blocks of Llama's form: a norm, a mixer and a residual sum, and then a norm, an MLP and another sum."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor

import neve
from neve.nn.serving import serve
from neve.transformers.decoding.cache import StepCache
from neve.transformers.decoding.mixers import FusedAttention, FusedDeltaRule, StepInputs
from neve.transformers.decoding.mlps import FusedExperts, FusedMlp
from neve.transformers.decoding.projection import Norms, RmsNorm
from neve.transformers.references import first_alike

_PRE_NORMS = ("input_layernorm",), ("post_attention_layernorm",)
# By each reference: the names of each half's norms.
_BLOCKS = {
    "llama.LlamaDecoderLayer": _PRE_NORMS,
    "mixtral.MixtralDecoderLayer": _PRE_NORMS,
    "phi3.Phi3DecoderLayer": _PRE_NORMS,
    "gpt_oss.GptOssDecoderLayer": _PRE_NORMS,
    "qwen3_5.Qwen3_5DecoderLayer": _PRE_NORMS,
    "qwen3_5_moe.Qwen3_5MoeDecoderLayer": _PRE_NORMS,
    "qwen3_next.Qwen3NextDecoderLayer": _PRE_NORMS,
    "gemma3.Gemma3DecoderLayer": (
        ("input_layernorm", "post_attention_layernorm"),
        ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    ),
}


class FusedBlock:
    """A half that it does not know runs as the model has it. Making one joins the weights of layers with one input.

    Raises:
        UnsupportedError: with the reason, if nothing can be fused.
    """

    def __init__(self, block: Any) -> None:
        if (reference := first_alike(block, _BLOCKS)) is None:
            raise neve.UnsupportedError("it is not a block like Llama's")
        self._norms = [Norms(*(RmsNorm.of(getattr(block, name)) for name in half)) for half in _BLOCKS[reference]]
        self._own_mixer = block.self_attn if hasattr(block, "self_attn") else block.linear_attn
        self._own_mlp = block.mlp
        self._mixer: Any = None
        self._mlp: Any = None
        if hasattr(block, "self_attn"):
            with contextlib.suppress(neve.UnsupportedError):
                self._mixer = FusedAttention(block.self_attn)
        else:
            self._mixer = FusedDeltaRule(block.linear_attn)
        with contextlib.suppress(neve.UnsupportedError):
            self._mlp = (
                FusedExperts(block.mlp)
                if hasattr(block.mlp, "experts") and not self._norms[1].after
                else FusedMlp(block.mlp)
            )
        if not (self._mixer or self._mlp):
            raise neve.UnsupportedError("neither its attention nor its MLP is like Llama's")

    def __str__(self) -> str:
        return f"fused {' and '.join(half.description for half in (self._mixer, self._mlp) if half)}"

    def __call__(self, hidden_states: Tensor, step: StepInputs) -> None:
        residual, (first, second) = hidden_states[:, 0], self._norms
        if self._mixer:
            self._mixer(residual, first, step)
        else:
            _add(hidden_states, self._own_mixer(hidden_states=first.before(hidden_states), **step.keywords), first)
        if self._mlp:
            self._mlp(residual, second)
        else:
            _add(hidden_states, self._own_mlp(second.before(hidden_states)), second)


def _add(hidden_states: Tensor, results: Any, norms: Norms) -> None:
    result = results[0] if isinstance(results, tuple) else results
    hidden_states += result if norms.after is None else norms.after(result)


def fused_twin(decoder: Any, cache: StepCache, rows: Tensor) -> Any:
    """A copy of the decoder for its steps, which shares all its layers but has the blocks fused where they can be."""
    twin = copy.copy(decoder)
    serve(twin, None)
    blocks, last = [], None
    for block in decoder._modules.get("layers", ()):
        try:
            fused = FusedBlock(block)
        except neve.UnsupportedError:
            blocks.append(block)
            last = None
            continue
        blocks.append(last := _twin_of(block, fused, cache, rows, may_overwrite=last is not None))
    if blocks:
        twin._modules = decoder._modules | {"layers": torch.nn.ModuleList(blocks)}
    return twin


def _twin_of(block: Any, fused: FusedBlock, cache: StepCache, rows: Tensor, may_overwrite: bool) -> Any:
    """It keeps the block's attributes, by which some models choose its mask."""

    def forward(hidden_states: Tensor, **keywords: Any) -> Tensor:
        if not may_overwrite:
            hidden_states = hidden_states.clone(memory_format=torch.contiguous_format)
        fused(hidden_states, StepInputs(cache, rows, keywords))
        return hidden_states

    twin = copy.copy(block)
    twin.forward = forward
    return twin
