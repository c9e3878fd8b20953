"""The peers' matrix products, on the same inputs as neve's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import neve
from neve.bench import humming_layers
from neve.bench.gemm import for_each_product, values_of
from neve.bench.timing import Call
from neve.bench.vllm_kernels import operators
from neve.ops.quant.reference import join_nibbles

# vLLM's number for its type `uint4b8`, which is INT4 with a zero point of 8.
_SYMMETRIC_INT4 = 1125899907892224


@for_each_product
def cublas(x: Any, w: Any) -> Call:
    """Multiplies in bfloat16, on tensors that were dequantised beforehand."""
    left, right = values_of(x), values_of(w)
    return lambda: F.linear(left, right)


def _dense_scales(x: neve.Quantized, w: neve.Quantized) -> tuple[Tensor, Tensor]:
    """The scales of x and of w's transpose, without the padding that neve's columns have."""
    return (x.scale.T.contiguous().T, w.scale.T) if w.block else (x.scale, w.scale)


@for_each_product
def torch_8_bit(x: neve.Quantized, w: neve.Quantized) -> Call:
    if x.format == "int8":
        return lambda: torch._int_mm(x.data, w.data.T)
    x_scale, w_scale = x.scale, w.scale.T if w.block else w.scale
    if x.block == (1, -1):
        x_scale = x_scale.flatten()[:, None]
    return lambda: torch._scaled_mm(x.data, w.data.T, x_scale, w_scale, out_dtype=torch.bfloat16)


def writing(out: Tensor, launch: Any, *arguments: Any) -> Call:
    """The call of a function that takes `out` among its arguments, and returns nothing."""

    def call() -> Tensor:
        launch(*arguments)
        return out

    return call


def result_of(x: neve.Quantized, w: neve.Quantized) -> Tensor:
    return x.data.new_empty((x.shape[0], w.shape[-2]), dtype=torch.bfloat16)


def deep_gemm() -> Any:
    from vllm.third_party import deep_gemm

    deep_gemm.set_pdl(True)
    return deep_gemm


@for_each_product
def deepgemm(x: neve.Quantized, w: neve.Quantized) -> Call:
    out = result_of(x, w)
    return writing(out, deep_gemm().fp8_gemm_nt, (x.data, x.scale), (w.data, w.scale), out)


@for_each_product
def cutlass(x: neve.Quantized, w: neve.Quantized) -> Call:
    out = result_of(x, w)
    return writing(out, operators("_C").cutlass_scaled_mm, out, x.data, w.data.T, *_dense_scales(x, w), None)


@for_each_product
def humming(x: Tensor, w: neve.Quantized) -> Call:
    layer = humming_layers.layer_of(w)
    tuning, _ = humming_layers.tuning(layer, len(x), "dense")
    return lambda: layer(x, tuning_config=tuning)


@for_each_product
def machete(x: Tensor, w: Any) -> Call:
    kernels, scales = operators("_C"), w.scale.T.contiguous().bfloat16()
    codes = kernels.machete_prepack_B(w.data.view(torch.int32).T, x.dtype, _SYMMETRIC_INT4, x.dtype)
    return lambda: kernels.machete_mm(x, codes, _SYMMETRIC_INT4, None, scales, None, w.block[1], None, None, None)


def in_marlin_order(w: neve.Quantized) -> tuple[Tensor, Tensor]:
    """Its codes and scales. vLLM's kernel for this ships only as PTX, which needs a newer driver than the rest does.

    In a tile of 64 features by 16 columns, each lane has a word for each 16 features, which is its fragment of them.
    """
    features, depth = w.shape
    codes = torch.stack([w.data & 15, w.data >> 4], -1)
    # The features are (tile, word, half, lane // 4), and the columns (tile, half, lane % 4, pair).
    by_lane = codes.view(features // 64, 4, 2, 8, depth // 16, 2, 4, 2).permute(4, 0, 3, 6, 1, 7, 2, 5)
    scales = w.scale.T.unflatten(1, (-1, 8, 8)).mT.flatten(1).bfloat16().contiguous()
    return join_nibbles(by_lane.reshape(depth // 16, -1)).view(torch.int32), scales


@for_each_product
def marlin(x: Tensor, w: neve.Quantized) -> Call:
    kernels, (codes, scales), sizes = operators("_C"), in_marlin_order(w), (len(x), *w.shape)
    locks = codes.new_zeros(4 * torch.cuda.get_device_properties().multi_processor_count)
    return lambda: kernels.marlin_gemm(
        x, None, codes, None, scales, None, None, locks, _SYMMETRIC_INT4, *sizes, False, True, False
    )
