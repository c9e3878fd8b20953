"""Goes through a model's attention layers and blocks, and gives neve those that it knows."""

import functools
from typing import Any, NoReturn

from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.modeling_utils import ModelMixin

import neve
from neve.diffusers.attention import BACKENDS
from neve.diffusers.blocks import FusedBlock
from neve.nn.report import Report
from neve.nn.serving import serve
from neve.runtime.checks import as_choice

# These see one row for each sample, or give one number for each head. Rounding them would save nothing.
_NOT_QUANTIZED = ("norm*", "to_gate_logits")


def accelerate_model(model: Any, quant: str | None, precision: str | None) -> Report:
    if not isinstance(model, ModelMixin):
        raise TypeError(
            f"model must be a diffusers model, such as a pipeline's transformer, not {type(model).__name__}"
        )
    quant = None if quant is None else as_choice("quant", quant, ("fp8", "int8"))
    backend = BACKENDS[None if precision is None else as_choice("precision", precision, ("8bit",))]
    kinds = model._repeated_blocks or model._no_split_modules or ()
    blocks = {name: layer for name, layer in model.named_modules() if type(layer).__name__ in kinds}
    if quant is not None and not blocks:
        raise neve.UnsupportedError(f"{type(model).__name__} does not say which of its layers are its blocks")

    report = Report()
    for name, layer in model.named_modules():
        if (processor := getattr(layer, "processor", None)) is None:
            continue
        if hasattr(processor, "_attention_backend"):
            processor._attention_backend, report.taken[name] = AttentionBackendName(backend), f"the back end {backend}"
        else:
            report.left[name] = f"its {type(processor).__name__} has no back ends"
    for name, block in blocks.items():
        if quant is not None:
            quantized = neve.nn.quantize_model(block, quant, activations=quant, skip=_NOT_QUANTIZED)
            report.taken |= {f"{name}.{inner}": text for inner, text in quantized.taken.items()}
            report.left |= {f"{name}.{inner}": text for inner, text in quantized.left.items()}
        try:
            serve(block, FusedBlock.of(block))
            report.taken[name] = "fused norms, RoPE and activations"
        except neve.UnsupportedError as reason:
            report.left[name] = str(reason)
    if any(isinstance(layer, neve.nn.QuantizedLinear) for layer in model.modules()):
        model.requires_grad_(False)
        for method in ("save_pretrained", "fuse_qkv_projections"):
            vars(model)[method] = functools.partial(_refuse, method)
    return report


def _refuse(method: str, *arguments: Any, **options: Any) -> NoReturn:
    raise neve.UnsupportedError(f"{method} does not know neve's quantised layers: call it before accelerate(quant=...)")
