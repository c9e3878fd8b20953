"""vLLM's experts, on `neve.moe`. They take the place of its Triton experts, whose weights have the same form."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized

import neve
from neve.engines import products

_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "silu": {"activation": "silu"},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "swigluoai": {"activation": "gpt_oss", "interleaved": True, "limit": 7.0},
}


@functools.cache
def prefer() -> None:
    for oracle in (fp8, unquantized):
        oracle.backend_to_kernel_cls = _with_neve_for_triton(oracle.backend_to_kernel_cls)
        oracle._get_priority_backends = _with_triton_first(oracle._get_priority_backends)


def _with_neve_for_triton(classes_of: Callable[..., list[type]]) -> Callable[..., list[type]]:
    return lambda backend: [NeveExperts if found is TritonExperts else found for found in classes_of(backend)]


def _with_triton_first(backends_for: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    return lambda *arguments: sorted(backends_for(*arguments), key=lambda backend: backend.name != "TRITON")


def note(module: Any, config: Any) -> None:
    kernel = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
    if kernel and isinstance(experts := kernel.fused_experts, NeveExperts) and experts.options is not None:
        products.took_experts(config.model_config.dtype, *experts.weights(module.w13_weight, module.w2_weight))


class NeveExperts(TritonExperts):
    """A layer that neve does not serve is left to Triton."""

    @functools.cached_property
    def options(self) -> dict[str, Any] | None:
        """The keywords of `neve.moe`, if it serves this layer."""
        layer, quant = self.moe_config, self.quant_config
        is_served = (
            layer.activation.value in _ACTIVATIONS
            and (quant.use_fp8_w8a8 or (quant.quant_dtype is None and quant.w1_scale is None))
            and (quant.block_shape is None or tuple(quant.block_shape) == products.BLOCK)
            and layer.in_dtype in products.HALF
            and layer.hidden_dim % 128 == 0
            and layer.intermediate_size_per_partition % (128 if quant.block_shape else 16) == 0
            and layer.num_local_experts <= 1024
            and not layer.is_lora_enabled
        )
        if not is_served:
            return None
        options = _ACTIVATIONS[layer.activation.value]
        return options | {"limit": quant.gemm1_clamp_limit} if layer.activation.value == "silu" else options

    def weights(self, w_up: Tensor, w_down: Tensor) -> tuple[Any, Any]:
        quant = self.quant_config
        up = products.as_weight(w_up, quant.w1_scale, quant.block_shape)
        return up, products.as_weight(w_down, quant.w2_scale, quant.block_shape)

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any) -> Any:
        return super().workspace_shapes(M, N, K, *others) if self.options is None else ((0,), (0,), (M, K))

    def apply(self, **call: Any) -> None:
        if self.options is None:
            super().apply(**call)
            return
        weights = (
            torch.ones_like(call["topk_weights"]) if call["apply_router_weight_on_input"] else call["topk_weights"]
        )
        scale = self.a1_scale if call["a1q_scale"] is None else call["a1q_scale"]
        up_bias, down_bias = (None if bias is None else bias.data for bias in (self.w1_bias, self.w2_bias))
        neve.moe(
            products.as_tokens(call["hidden_states"], scale), *self.weights(call["w1"], call["w2"]),
            weights,
            call["topk_ids"], up_bias=up_bias, down_bias=down_bias, expert_map=call["expert_map"], out=call["output"],
            **self.options,
        )  # fmt: skip
