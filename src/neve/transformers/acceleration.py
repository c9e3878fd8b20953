"""Goes through a model's layers, and gives neve those that it knows."""

import inspect
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

import neve
from neve.nn.experts import QuantizedExperts
from neve.nn.norms import recognize_norm
from neve.nn.recognition import is_experts
from neve.nn.report import Report
from neve.nn.serving import own_class, serve
from neve.transformers import NAME, functions, rope
from neve.transformers.attention import obstacle_to_attention
from neve.transformers.decoding.blocks import FusedBlock
from neve.transformers.decoding.forward import Decoding, check_recordable
from neve.transformers.feed_forward import GatedMlp, prepare_experts


def accelerate_model(model: Any, attention: str | None, graphs: bool, takes_experts: bool = True) -> Report:
    """With no `attention` the model keeps the one that it has."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, not {type(model).__name__}")
    layers = list(_with_owners(model, "", model))
    if attention is not None:
        with warnings.catch_warnings(action="ignore"):  # The report says which layers keep theirs.
            for owner in dict.fromkeys(owner for _, _, owner in layers):
                if obstacle_to_attention(own_class(owner)) is None and owner.config._attn_implementation != attention:
                    owner.set_attn_implementation(attention)
    if takes_experts and any(is_experts(layer) for _, layer, _ in layers):
        model.set_experts_implementation(NAME)

    report = Report()
    for name, layer, owner in layers:
        try:
            if taken := _take(layer, owner, report, name):
                report.taken[name] = taken
        except neve.UnsupportedError as reason:
            report.left[name] = str(reason)
    for name, layer, _ in layers:
        if _is_decoder(layer):
            _take_decoder(layer, name, graphs, report)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # The weights that were joined have left their old memory behind.
    return report


def _with_owners(layer: Any, name: str, owner: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each layer with the innermost model that holds it, such as a vision tower."""
    owner = layer if isinstance(layer, PreTrainedModel) else owner
    yield name, layer, owner
    for child_name, child in layer.named_children():
        yield from _with_owners(child, f"{name}.{child_name}".lstrip("."), owner)


def _take(layer: Any, owner: Any, report: Report, name: str) -> str | None:
    """Returns what the layer runs on, or None if it is of no kind that neve has."""
    kind, uses = type(layer).__name__, functions.names_used(own_class(layer).forward)
    if isinstance(layer, neve.nn.QuantizedLinear | QuantizedExperts):
        return "linear" if isinstance(layer, neve.nn.QuantizedLinear) else "moe"
    if is_experts(layer):
        if layer.config._experts_implementation != NAME:
            raise neve.UnsupportedError(f"its experts_implementation is {layer.config._experts_implementation}")
        prepare_experts(layer)
        return "moe"
    recurrent = [operator for function, (operator, _) in functions.RECURRENT.items() if function in uses]
    is_attention = "ALL_ATTENTION_FUNCTIONS" in uses
    if not (recurrent or is_attention or re.search("(Norm|NormGated|MLP|Attention|Experts|Mixer)$", kind)):
        return None
    if is_attention and not recurrent:
        return _take_attention(layer, owner, uses, report, name)
    if "forward" in vars(layer):
        raise neve.UnsupportedError("its forward has been replaced")
    if recurrent:
        serve(layer, functions.OwnForward(None))
        return ", ".join(dict.fromkeys(recurrent))
    if "Norm" in kind:
        serve(layer, norm := recognize_norm(layer))
        return str(norm)
    if any(is_experts(child) or isinstance(child, QuantizedExperts) for child in layer.children()):
        return None
    if kind.endswith("MLP"):
        serve(layer, mlp := GatedMlp.of(layer))
        return f"gated {mlp.kind}"
    if any(type(inner).__name__.endswith("Attention") for inner in layer.modules() if inner is not layer):
        return None
    raise neve.UnsupportedError("it computes by itself what neve has an operator for")


def _take_attention(layer: Any, owner: Any, uses: frozenset[str], report: Report, name: str) -> str:
    rotation, rotary, function = None, getattr(owner, "rotary_emb", None), functions.own_rotation(layer)
    if rope.FUNCTION in uses and function and rotary is not None and "forward" not in vars(layer):
        rotation = rope.recognize_rope(function, layer, rotary)
    if rotation:
        serve(layer, functions.OwnForward(rotation))
        report.taken[f"{name} (RoPE)"] = "rope_"
    elif any("rotary" in used or "rope" in used for used in uses):
        report.left[f"{name} (RoPE)"] = "its rotation is not one of plain tables"
    if (implementation := getattr(layer, "config", owner.config)._attn_implementation) != NAME:
        obstacle = obstacle_to_attention(own_class(owner))
        raise neve.UnsupportedError(f"it {obstacle}" if obstacle else f"its attn_implementation is {implementation}")
    return "attention"


def _is_decoder(layer: Any) -> bool:
    if not isinstance(layer, PreTrainedModel) or getattr(layer.config, "is_encoder_decoder", False):
        return False
    if any(isinstance(inner, PreTrainedModel) for inner in layer.modules() if inner is not layer):
        return False
    return bool({"cache", "past_key_values", "cache_params"} & inspect.signature(layer.forward).parameters.keys())


def _take_decoder(decoder: Any, name: str, graphs: bool, report: Report) -> None:
    label = f"{name} (decoding)".lstrip()
    try:
        if not graphs:
            raise neve.UnsupportedError("graphs is False")
        check_recordable(decoder)
    except neve.UnsupportedError as reason:
        serve(decoder, None)
        report.left[label] = str(reason)
        return
    serve(decoder, Decoding())
    report.taken[label] = "a CUDA graph, if a step can be recorded"
    for index, block in enumerate(decoder._modules.get("layers", ())):
        label = f"{name}.layers.{index} (decoding)".lstrip(".")
        try:
            report.taken[label] = str(FusedBlock(block))
        except neve.UnsupportedError as reason:
            report.left[label] = str(reason)
