"""vLLM's linear kernels, on `neve.linear`. FP8 tokens come from vLLM, whose compiler fuses their quantiser."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import CutlassInt8ScaledMMLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import FP8ScaledMMLinearKernel
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.parameter import permute_param_layout_
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

import neve
from neve.engines import products

Verdict = tuple[bool, str | None]


def prefer() -> None:
    """`register_linear_kernel` would put each last in its list, where it is never reached."""
    for table, kernel in (
        (kernels._POSSIBLE_FP8_KERNELS, NeveFp8Kernel),
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS, NeveFp8BlockKernel),
        (kernels._POSSIBLE_INT8_KERNELS, NeveInt8Kernel),
        (kernels._POSSIBLE_KERNELS, NeveInt4Kernel),
    ):
        table[PlatformEnum.CUDA] = [kernel, *(other for other in table[PlatformEnum.CUDA] if other is not kernel)]
    utils.default_unquantized_gemm = _unquantized_gemm


def note_unquantized(module: Any) -> None:
    method = type(getattr(module, "quant_method", None))
    is_head = method is UnquantizedEmbeddingMethod and isinstance(module, ParallelLMHead)
    if (method is UnquantizedLinearMethod or is_head) and products.is_served(module.weight):
        products.took_linear(module.weight.dtype, module.weight)


def _unquantized_gemm(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dtype == weight.dtype and x.stride(-1) == 1 and products.is_served(weight):
        return products.linear(x, weight, bias=bias)
    return torch.nn.functional.linear(x, weight, bias)


def _verdict(is_served: bool, needs: str) -> Verdict:
    return is_served, None if is_served else f"needs {needs}"


class _OnNeve:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return _verdict((compute_capability or 80) >= 80, "compute capability 8.0")

    def _linear(self, *operands: Any, **options: Any) -> Tensor:
        return products.linear(*operands, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT), **options)


class NeveFp8Kernel(_OnNeve, FP8ScaledMMLinearKernel):
    """With one scale for the weight or for each of its rows. vLLM holds it transposed."""

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        is_served = config.weight_shape[1] % 16 == 0 and config.out_dtype in products.HALF
        return _verdict(is_served, "a 16-bit result, and a K that is a multiple of 16")

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, scale, *_ = self._get_layer_params(layer)
        products.took_linear(self.config.out_dtype, weight.T, scale)

    def apply_scaled_mm(
        self, *, A: Tensor, B: Tensor, out_dtype: torch.dtype, As: Tensor, Bs: Tensor, bias: Tensor | None,
        output_shape: list[int],
    ) -> Tensor:  # fmt: skip
        return self._linear(A, B.T, Bs, x_scale=As, bias=bias, out_dtype=out_dtype).view(*output_shape)


class NeveFp8BlockKernel(_OnNeve, Fp8BlockScaledMMLinearKernel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.quant_fp8.column_major_scales = True

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        tokens, weight = config.activation_quant_key.scale, config.weight_quant_key.scale
        in_blocks = (*tokens.group_shape, *weight.group_shape) == (1, 128, *products.BLOCK) and not tokens.static
        is_served = in_blocks and config.weight_shape[1] % 128 == 0 and config.out_dtype in products.HALF
        return _verdict(is_served, "a 16-bit result, and whole blocks of 128 along K")

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        given = self._get_layer_params(layer)
        scale = given.weight_scale if given.weight_scale_inv is None else given.weight_scale_inv
        scale.data = scale.data.float()
        products.took_linear(self.config.out_dtype, given.weight, scale, block=products.BLOCK)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return self._linear(A, B, Bs, x_scale=As, block=products.BLOCK, out_dtype=self.config.out_dtype)


class NeveInt8Kernel(_OnNeve, CutlassInt8ScaledMMLinearKernel):
    """It shares that kernel's form of the weights, and with it what neve lacks."""

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return _verdict(config.input_symmetric and not config.is_static_input_scheme, "symmetric, dynamic activations")

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        weight, scale, *_ = self._get_layer_params(layer)
        if products.is_served(weight.T):
            products.took_linear(layer.params_dtype, weight.T, scale)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scale, *_ = self._get_layer_params(layer)
        if products.is_served(weight.T):
            return self._linear(x, weight.T, scale, bias=bias)
        result: Tensor = super().apply_weights(layer, x, bias)
        return result


class NeveInt4Kernel(_OnNeve, MPLinearKernel):
    """W4A16, for AWQ, GPTQ and compressed-tensors."""

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        columns, rows = config.partition_weight_shape
        is_int4 = config.weight_type == (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8)
        has_whole_groups = products.is_served_in_int4(rows, columns, config.group_size)
        is_served = is_int4 and config.act_type in products.HALF and has_whole_groups
        return _verdict(is_served and not config.has_g_idx, "INT4 in whole groups without act-order, by 16 bits")

    def process_weights_after_loading(self, layer: Any) -> None:
        codes, scale, zeros, _ = self._get_weight_params(layer)
        permute_param_layout_(codes, input_dim=1, output_dim=0, packed_dim=1)
        permute_param_layout_(scale, input_dim=1, output_dim=0)
        if self.config.zero_points:
            permute_param_layout_(zeros, input_dim=1, output_dim=0, packed_dim=0)
        weight = neve.Quantized.from_checkpoint(
            "compressed-tensors", codes.data.contiguous(), scale.data.contiguous(),
            zeros=zeros.data.contiguous() if self.config.zero_points else None, group_size=self.config.group_size,
        )  # fmt: skip
        self._transform_param(layer, self.w_q_name, lambda _: weight.data)
        self._transform_param(layer, self.w_s_name, lambda _: weight.scale)
        self._layout = {"block": weight.block, "int4_packing": weight.packing}
        products.took_linear(self.config.act_type, weight.data, weight.scale, **self._layout)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        codes, scale, *_ = self._get_weight_params(layer)
        return self._linear(x, codes, scale, bias=bias, **self._layout)
