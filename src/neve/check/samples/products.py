"""Sample calls of the GEMMs and the experts."""

import torch
from torch import Tensor

import neve
from neve.check.samples import draws
from neve.check.samples.draws import Tensors, integers, randn
from neve.check.samples.sample import Sample


def _linear(tokens: int) -> Tensors:
    return {"x": randn(tokens, 640), "w": randn(200, 640) / 32, "bias": torch.randn(200)}


def _norm_linear(tokens: int) -> Tensors:
    return {**_linear(tokens), "norm_weight": randn(640)}


def _add_linear(tokens: int) -> Tensors:
    return {"residual": randn(tokens, 200) / 4, **_linear(tokens)}


def _project_qkv(tokens: int) -> Tensors:
    rotation = {name: x for name, x in draws.rotated_heads(tokens).items() if name not in ("q", "k")}
    caches = {name: randn(41, 16, 2, 128) for name in ("k_cache", "v_cache")}
    projection = {"x": randn(tokens, 320), "norm_weight": randn(320), "w": randn(896, 320) / 32}
    return {
        **projection,
        **rotation,
        **caches,
        "slots": draws.appended_kv(tokens)["slots"],
        "v_scale": torch.rand(2) + 0.5,
    }


def _linear_fp8(tokens: int) -> Tensors:
    codes = {name: randn(rows, 640).round().to(torch.float8_e4m3fn) for name, rows in (("x", tokens), ("w", 200))}
    return {**codes, "scale": torch.rand(tokens, 5) / 4, "bias": randn(200)}


def _multiply_fp8(x: Tensor, w: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    quarters = torch.full((2, 5), 0.25, device=getattr(w, "device", None))
    weight = neve.Quantized(w, quarters, format="fp8", block=(128, 128))
    return neve.linear(neve.Quantized(x, scale, format="fp8", block=(1, 128)), weight, bias=bias)


def _grouped_linear(tokens: int) -> Tensors:
    return {
        "x": randn(tokens, 320),
        "w": randn(5, 200, 320) / 16,
        "offsets": draws.offsets(9, tokens),
        "lens": integers(0, tokens + 1, 9),
        "weight_ids": integers(0, 5, 9),
        "bias": randn(5, 200),
    }


def _lora(tokens: int) -> Tensors:
    weights = {"a": randn(5, 16, 320) / 16, "b": randn(5, 200, 16) / 4}
    return {"y": randn(tokens, 200), "x": randn(tokens, 320), **weights, "adapter_ids": integers(-1, 5, tokens)}


def _moe_route(tokens: int) -> Tensors:
    return {"logits": torch.randn(tokens, 48), "bias": torch.randn(48) / 64}


def _moe_sort(tokens: int) -> Tensors:
    return {"ids": integers(0, 12, tokens, 3), "expert_map": integers(-1, 9, 12)}


def _sort_and_offsets(ids: Tensor, expert_map: Tensor) -> Tensor:
    """Each place of the order with the offsets, as the suite expects a row for each token."""
    order, offsets = neve.moe_sort(ids, 9, expert_map=expert_map)
    return torch.cat([order[:, None], offsets.expand(len(order), -1)], 1)


def _moe(tokens: int) -> Tensors:
    return {
        "x": randn(tokens, 320),
        "w_up": randn(9, 144, 320) / 16,
        "w_down": randn(9, 320, 72) / 16,
        "weights": torch.rand(tokens, 3) / 2,
        **_moe_sort(tokens),
        "up_bias": randn(9, 144),
        "down_bias": randn(9, 320),
    }


def _moe_with_addends(tokens: int) -> Tensors:
    arguments = {name: x for name, x in _moe(tokens).items() if name != "expert_map"}
    arguments |= {
        "w_up": randn(170, 64, 320) / 32,
        "w_down": randn(170, 320, 64) / 16,
        "ids": integers(0, 170, tokens, 3),
    }
    arguments |= {"up_bias": randn(170, 64) / 4, "down_bias": randn(170, 320)}
    return {**arguments, "shared": randn(tokens, 320), "shared_gate": randn(tokens), "residual": randn(tokens, 320)}


SAMPLES = [
    Sample("linear", _linear, any_rank=True),
    Sample("linear", _linear_fp8, form="FP8 in blocks", call=_multiply_fp8),
    Sample("norm_linear", _norm_linear, constants={"activation": "silu"}, vectors=("norm_weight",), any_rank=True),
    Sample("add_linear_", _add_linear, written=("residual",), any_rank=True),
    Sample("project_qkv_", _project_qkv, written=("k_cache", "v_cache"), vectors=("norm_weight",)),
    Sample("grouped_linear", _grouped_linear),
    Sample("lora_", _lora, written=("y",)),
    Sample("moe_route", _moe_route, constants={"top_k": 4, "groups": 6, "top_groups": 3}),
    Sample("moe_sort", _moe_sort, call=_sort_and_offsets),
    Sample("moe", _moe),
    Sample("moe", _moe_with_addends, form="with addends", constants={"gated": False, "activation": "relu2"}),
]
