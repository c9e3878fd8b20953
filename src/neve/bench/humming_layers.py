"""neve's weights as layers of Humming, which serves both the dense products and the experts."""

import json
from typing import Any

import torch
from torch import Tensor

import neve

_WEIGHTS: dict[str, dict[str, Any]] = {
    "int4": {"dtype": "uint4"},
    "fp8": {"dtype": "float8e4m3", "group_size_n": 128},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
}


def layer_of(w: neve.Quantized, bias: Tensor | None = None, x_block: int | None = None) -> Any:
    """With `x_block`, the layer quantises its input to FP8 in blocks so wide, or by rows if that is -1."""
    from humming.layer import HummingLayer

    *experts, features, depth = w.shape
    with w.device:
        layer = HummingLayer(
            shape_n=features,
            shape_k=depth,
            num_experts=experts[0] if experts else None,
            weight_config=_WEIGHTS[w.format] | {"group_size": depth // w.scale.shape[-1]},
            input_config=None if x_block is None else {"dtype": "float8e4m3", "group_size": max(x_block, 0)},
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
        )
    tensors = {
        "weight": w.data.view(torch.int32),
        "weight_scale": w.scale.bfloat16() if w.format == "int4" else w.scale,
    }
    layer.load_from_tensors(tensors if bias is None else tensors | {"bias": bias})
    layer.transform()
    return layer


def tuning(layer: Any, rows: int, kind: str) -> tuple[str, int]:
    """Its own choice for so many rows, and that tile's height. Left alone it would also compile for all others."""
    from humming.tune import get_heuristics_config

    chosen = get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=kind)
    return json.dumps(chosen), chosen["block_shape"][0]
