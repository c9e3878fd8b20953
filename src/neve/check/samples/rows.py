"""Sample calls of the row operators and of quantising."""

import torch
from torch import Tensor

import neve
from neve.check.samples import draws
from neve.check.samples.draws import Tensors, randn
from neve.check.samples.sample import Sample


def _rms_norm(tokens: int) -> Tensors:
    return {**draws.rows(tokens), "weight": randn(640)}


def _add_rms_norm(tokens: int) -> Tensors:
    return {**_rms_norm(tokens), **{name: randn(tokens, 640) for name in ("residual", "gate", "scale", "shift")}}


def _layer_norm(tokens: int) -> Tensors:
    return {**_rms_norm(tokens), "bias": randn(640)}


def _add_layer_norm(tokens: int) -> Tensors:
    return {**_add_rms_norm(tokens), "bias": randn(640)}


def _rms_norm_rope(tokens: int) -> Tensors:
    return {**_rms_norm(tokens), "cos": torch.rand(tokens, 5, 64), "sin": torch.rand(tokens, 5, 64)}


def _rope_append_kv(tokens: int) -> Tensors:
    return {**draws.rotated_heads(tokens), **draws.appended_kv(tokens), "q_weight": randn(128), "k_weight": randn(128)}


def _dequantize(tokens: int) -> Tensors:
    return {"data": randn(tokens, 640).to(torch.float8_e4m3fn), "scale": torch.rand(tokens, 5)}


def _dequantize_blocks(data: Tensor, scale: Tensor) -> Tensor:
    return neve.dequantize(neve.Quantized(data, scale, format="fp8", block=(1, 128)))


def _pack_int4(x: Tensor) -> tuple[Tensor, Tensor]:
    packed = neve.pack_weight(neve.quantize(x, "int4", block=(1, 128)))
    return packed.data, packed.scale.mT


SAMPLES = [
    Sample("rms_norm", _rms_norm, vectors=("weight",), any_rank=True),
    Sample("add_rms_norm_", _add_rms_norm, written=("residual",), vectors=("weight",)),
    Sample("layer_norm", _layer_norm, vectors=("weight", "bias"), any_rank=True),
    Sample("add_layer_norm_", _add_layer_norm, written=("residual",), vectors=("weight", "bias")),
    Sample("rms_norm_rope", _rms_norm_rope, vectors=("weight",)),
    Sample(
        "activation",
        draws.rows,
        constants={"kind": "silu", "gated": True, "quant": "fp8", "quant_block": (1, -1)},
        any_rank=True,
    ),
    Sample("rope_", draws.rotated_heads, written=("q", "k")),
    Sample("rope_append_kv_", _rope_append_kv, ("q", "k", "k_cache", "v_cache"), vectors=("q_weight", "k_weight")),
    Sample("quantize", draws.rows, constants={"format": "fp8", "block": (1, 128)}, any_rank=True),
    Sample("dequantize", _dequantize, call=_dequantize_blocks),
    Sample("pack_weight", draws.rows, any_rank=True, call=_pack_int4),
]
