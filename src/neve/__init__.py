"""GPU kernels for LLM and diffusion inference. Names resolve on first use, so importing neve does nothing."""

import importlib
import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neve import build as build
    from neve import compat as compat
    from neve import diffusers as diffusers
    from neve import jax as jax
    from neve import nn as nn
    from neve import transformers as transformers
    from neve.build.errors import UnsupportedError as UnsupportedError
    from neve.build.version import __version__ as __version__
    from neve.ops.attention.dense import attention as attention
    from neve.ops.attention.merge import merge_attention as merge_attention
    from neve.ops.attention.mla import mla_attention as mla_attention
    from neve.ops.attention.paged import paged_attention as paged_attention
    from neve.ops.attention.ragged import ragged_attention as ragged_attention
    from neve.ops.comm.communicator import Communicator as Communicator
    from neve.ops.gemm.add_linear import add_linear_ as add_linear_
    from neve.ops.gemm.dense.linear import linear as linear
    from neve.ops.gemm.grouped.grouped_linear import grouped_linear as grouped_linear
    from neve.ops.gemm.norm_linear import norm_linear as norm_linear
    from neve.ops.gemm.project_qkv import project_qkv_ as project_qkv_
    from neve.ops.indexer.index_scores import index_scores as index_scores
    from neve.ops.indexer.top_k_indices import top_k_indices as top_k_indices
    from neve.ops.kv_cache.append_kv import append_kv_ as append_kv_
    from neve.ops.kv_cache.append_latent import append_latent_ as append_latent_
    from neve.ops.moe.lora import lora_ as lora_
    from neve.ops.moe.moe import moe as moe
    from neve.ops.moe.moe_route import moe_route as moe_route
    from neve.ops.moe.moe_sort import moe_sort as moe_sort
    from neve.ops.quant.dequantize import dequantize as dequantize
    from neve.ops.quant.pack_weight import pack_weight as pack_weight
    from neve.ops.quant.quantize import quantize as quantize
    from neve.ops.quant.quantized import Quantized as Quantized
    from neve.ops.recurrent.causal_conv import causal_conv_ as causal_conv_
    from neve.ops.recurrent.conv_delta_rule import conv_delta_rule_ as conv_delta_rule_
    from neve.ops.recurrent.gated_delta_rule import gated_delta_rule_ as gated_delta_rule_
    from neve.ops.recurrent.gated_rms_norm import gated_rms_norm as gated_rms_norm
    from neve.ops.recurrent.lightning_attention import lightning_attention_ as lightning_attention_
    from neve.ops.recurrent.selective_scan import selective_scan_ as selective_scan_
    from neve.ops.rows.activation import activation as activation
    from neve.ops.rows.layer_norm import add_layer_norm_ as add_layer_norm_
    from neve.ops.rows.layer_norm import layer_norm as layer_norm
    from neve.ops.rows.rms_norm import add_rms_norm_ as add_rms_norm_
    from neve.ops.rows.rms_norm import rms_norm as rms_norm
    from neve.ops.rows.rms_norm_rope import rms_norm_rope as rms_norm_rope
    from neve.ops.rows.rope import rope_ as rope_
    from neve.ops.rows.rope import rope_append_kv_ as rope_append_kv_
    from neve.ops.sampling.penalize import penalize_ as penalize_
    from neve.ops.sampling.sample import sample as sample
    from neve.ops.sampling.sampling_probs import sampling_probs as sampling_probs
    from neve.ops.sampling.top_logprobs import top_logprobs as top_logprobs
    from neve.ops.speculative.build_draft_tree import build_draft_tree as build_draft_tree
    from neve.ops.speculative.verify_draft import verify_draft as verify_draft

_HOMES = {
    "__version__": "neve.build.version",
    "UnsupportedError": "neve.build.errors",
    "append_kv_": "neve.ops.kv_cache.append_kv",
    "append_latent_": "neve.ops.kv_cache.append_latent",
    "index_scores": "neve.ops.indexer.index_scores",
    "top_k_indices": "neve.ops.indexer.top_k_indices",
    "attention": "neve.ops.attention.dense",
    "causal_conv_": "neve.ops.recurrent.causal_conv",
    "conv_delta_rule_": "neve.ops.recurrent.conv_delta_rule",
    "gated_delta_rule_": "neve.ops.recurrent.gated_delta_rule",
    "gated_rms_norm": "neve.ops.recurrent.gated_rms_norm",
    "selective_scan_": "neve.ops.recurrent.selective_scan",
    "lightning_attention_": "neve.ops.recurrent.lightning_attention",
    "merge_attention": "neve.ops.attention.merge",
    "mla_attention": "neve.ops.attention.mla",
    "paged_attention": "neve.ops.attention.paged",
    "ragged_attention": "neve.ops.attention.ragged",
    "Communicator": "neve.ops.comm.communicator",
    "activation": "neve.ops.rows.activation",
    "rms_norm": "neve.ops.rows.rms_norm",
    "add_rms_norm_": "neve.ops.rows.rms_norm",
    "layer_norm": "neve.ops.rows.layer_norm",
    "add_layer_norm_": "neve.ops.rows.layer_norm",
    "rms_norm_rope": "neve.ops.rows.rms_norm_rope",
    "rope_": "neve.ops.rows.rope",
    "rope_append_kv_": "neve.ops.rows.rope",
    "quantize": "neve.ops.quant.quantize",
    "dequantize": "neve.ops.quant.dequantize",
    "Quantized": "neve.ops.quant.quantized",
    "pack_weight": "neve.ops.quant.pack_weight",
    "linear": "neve.ops.gemm.dense.linear",
    "add_linear_": "neve.ops.gemm.add_linear",
    "norm_linear": "neve.ops.gemm.norm_linear",
    "project_qkv_": "neve.ops.gemm.project_qkv",
    "grouped_linear": "neve.ops.gemm.grouped.grouped_linear",
    "lora_": "neve.ops.moe.lora",
    "moe": "neve.ops.moe.moe",
    "moe_route": "neve.ops.moe.moe_route",
    "moe_sort": "neve.ops.moe.moe_sort",
    "sample": "neve.ops.sampling.sample",
    "sampling_probs": "neve.ops.sampling.sampling_probs",
    "penalize_": "neve.ops.sampling.penalize",
    "top_logprobs": "neve.ops.sampling.top_logprobs",
    "build_draft_tree": "neve.ops.speculative.build_draft_tree",
    "verify_draft": "neve.ops.speculative.verify_draft",
}
_SUBMODULES = ("build", "compat", "diffusers", "jax", "nn", "transformers")

if not TYPE_CHECKING:
    __all__ = sorted(set(_HOMES) - {"__version__"})


class _AfterTorch:
    """An import hook. `torch.load` opens a saved `Quantized` only if that class has been registered with torch."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(_HOMES["Quantized"])

            loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if sys.modules.get("torch"):
    importlib.import_module(_HOMES["Quantized"])
else:
    sys.meta_path.insert(0, _AfterTorch())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"neve.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'neve' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_SUBMODULES})
