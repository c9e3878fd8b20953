"""SGLang's experts, on `neve.moe`. They take the place of its Triton runner, whose weights have the same form."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from torch import Tensor

import neve
from neve.engines import products

# The keywords that neve reads, or whose meaning the tensors' dtypes and shapes carry. Any other must be off.
_KNOWN = {
    *("hidden_states", "w1", "w2", "topk_output", "moe_runner_config", "b1", "b2", "w1_scale", "w2_scale", "a1_q"),
    *("a1_scale", "a2_scale", "block_shape", "use_fp8_w8a8", "per_channel_quant"),
    "fuse_swiglu_interleaved",
}
_FP8_AND_SCALE = torch.float8_e4m3fn, torch.float32
_GPT_OSS_ALPHA = 1.702


def _experts(theirs: Any, *arguments: Any, **call: Any) -> Tensor:
    has_others = arguments or any(
        value is not None and value is not False for name, value in call.items() if name not in _KNOWN
    )
    block, scales = call.get("block_shape"), (call.get("w1_scale"), call.get("w2_scale"))
    if has_others or (options := _options(call["moe_runner_config"], call["w1"], call["w2"], scales[0], block)) is None:
        result: Tensor = theirs(*arguments, **call)
        return result
    x, (weights, ids, _) = call["hidden_states"], call["topk_output"]
    if call["moe_runner_config"].routed_scaling_factor not in (None, 1):
        weights = weights * call["moe_runner_config"].routed_scaling_factor
    if call.get("fuse_swiglu_interleaved"):
        options["interleaved"] = True
    w_up, w_down = products.as_weight(call["w1"], scales[0], block), products.as_weight(call["w2"], scales[1], block)
    return neve.moe(
        products.quantized_for(w_up, x), w_up, w_down, weights, ids, up_bias=call.get("b1"), down_bias=call.get("b2"),
        out=torch.empty_like(x), **options,
    )  # fmt: skip


HOOKS = {"sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe.fused_experts": _experts}


def _options(config: Any, w_up: Tensor, w_down: Tensor, scale: Tensor | None, block: Any) -> dict[str, Any] | None:
    """The keywords of `neve.moe`, if it serves such a layer."""
    is_served = (
        products.is_served(w_up)
        and products.is_served(w_down)
        and len(w_up) <= 1024
        and (w_up.dtype in products.HALF if scale is None else (w_up.dtype, scale.dtype) == _FP8_AND_SCALE)
        and (block is None or (tuple(block) == products.BLOCK and w_up.shape[2] % 128 == w_down.shape[2] % 128 == 0))
        and config.is_gated
        and not (config.no_combine or config.apply_router_weight_on_input)
        and config.swiglu_limit is None
        and getattr(config, "gemm1_beta", None) is None
    )
    if not is_served:
        return None
    if config.activation in ("silu", "gelu") and config.gemm1_alpha is None and config.gemm1_clamp_limit is None:
        return {"activation": config.activation}
    if config.activation == "silu" and config.gemm1_alpha == _GPT_OSS_ALPHA:
        return {"activation": "gpt_oss", "interleaved": config.gate_up_interleaved, "limit": config.gemm1_clamp_limit}
    return None


def note(module: Any, dtype: torch.dtype) -> None:
    if not isinstance(module, FusedMoE) or not hasattr(module, "w13_weight"):
        return
    # compressed-tensors has a scheme for each layer.
    runner = getattr(getattr(module, "scheme", None) or module.quant_method, "runner", None)
    ending = "weight_scale_inv" if hasattr(module, "w13_weight_scale_inv") else "weight_scale"
    scales = [getattr(module, f"{name}_{ending}", None) for name in ("w13", "w2")]
    block = getattr(getattr(module.quant_method, "quant_config", None), "weight_block_size", None)
    up, down = module.w13_weight, module.w2_weight
    if runner and runner.runner_backend.is_triton() and _options(runner.config, up, down, scales[0], block):
        products.took_experts(
            dtype, products.as_weight(up, scales[0], block), products.as_weight(down, scales[1], block)
        )
