"""SGLang's linear layers in 16 bits, FP8, INT8 and INT4, on `neve.linear`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from torch import Tensor

from neve.engines import products
from neve.engines.sglang import int4

_QUANTIZATION = "sglang.srt.layers.quantization"
_COMPRESSED_INT8 = f"{_QUANTIZATION}.compressed_tensors.schemes.compressed_tensors_w8a8_int8.CompressedTensorsW8A8Int8"
Product = Callable[..., Tensor]


def hooks(batch_invariant: bool) -> dict[str, Any]:
    linear = functools.partial(products.linear, batch_invariant=batch_invariant)
    return {
        f"{_QUANTIZATION}.unquant.UnquantizedLinearMethod.apply": functools.partial(_unquantized, linear),
        f"{_QUANTIZATION}.w8a8_int8.W8A8Int8LinearMethod.apply": functools.partial(_int8, linear),
        f"{_COMPRESSED_INT8}.apply_weights": functools.partial(_int8, linear),
        f"{_QUANTIZATION}.fp8_utils.apply_fp8_linear": functools.partial(_fp8, linear),
        f"{_QUANTIZATION}.fp8_utils.dispatch_w8a8_block_fp8_linear": functools.partial(_choose_block_fp8, linear),
        **int4.hooks(linear),
    }


def note(module: Any, dtype: torch.dtype) -> None:
    if not isinstance(module, LinearBase) or (weight := getattr(module, "weight", None)) is None:
        return
    scale = getattr(module, "weight_scale_inv", getattr(module, "weight_scale", None))
    if scale is None:
        if weight.dtype == dtype and products.is_served(weight):
            products.took_linear(dtype, weight)
    elif scale.dtype == torch.float32 and weight.itemsize == 1:
        # Only a weight in blocks is not held transposed.
        if products.is_served(weight.T):
            products.took_linear(dtype, weight.T, scale)
        elif products.is_served(weight) and scale.shape == tuple(-(-size // 128) for size in weight.shape):
            products.took_linear(dtype, weight, scale, block=products.BLOCK)


def _is_served(x: Any, weight: Tensor) -> bool:
    """Tokens that SGLang has quantised already, in a fused norm, are left to it."""
    return isinstance(x, Tensor) and x.dtype in products.HALF and x.stride(-1) == 1 and products.is_served(weight)


def _unquantized(linear: Product, theirs: Product, method: Any, layer: Any, x: Tensor, bias: Any = None) -> Tensor:
    if _is_served(x, layer.weight) and x.dtype == layer.weight.dtype and layer.weight.dim() == 2:
        return linear(x, layer.weight, bias=bias)
    return theirs(method, layer, x, bias)


def _int8(linear: Product, theirs: Product, method: Any, layer: Any, x: Tensor, bias: Any = None) -> Tensor:
    if _is_served(x, layer.weight.T):
        return linear(x, layer.weight.T, layer.weight_scale, bias=bias)
    return theirs(method, layer, x, bias)


def _fp8(
    linear: Product, theirs: Product, input: Tensor, weight: Tensor, weight_scale: Tensor, *rest: Any, **options: Any,
) -> Tensor:  # fmt: skip
    """A checkpoint's static scale for the tokens is passed over: one for each token costs no more."""
    if not rest and _is_served(input, weight.T):
        return linear(input, weight.T, weight_scale, bias=options.get("bias"))
    return theirs(input, weight, weight_scale, *rest, **options)


def _choose_block_fp8(linear: Product, choose: Callable[..., Product], *arguments: Any, **options: Any) -> Product:
    theirs = choose(*arguments, **options)
    # A partial function has options of its own, such as scales that must be powers of two.
    if isinstance(theirs, functools.partial):
        return theirs

    def multiply(
        input: Tensor, weight: Tensor, block_size: list[int], weight_scale: Tensor, input_scale: Tensor | None = None,
        bias: Tensor | None = None, **others: Any,
    ) -> Tensor:  # fmt: skip
        is_in_blocks = tuple(block_size) == products.BLOCK and weight_scale.dtype == torch.float32
        if is_in_blocks and _is_served(input, weight) and weight.shape[1] % 128 == 0:
            return linear(input, weight, weight_scale, block=products.BLOCK, bias=bias)
        return theirs(input, weight, block_size, weight_scale, input_scale=input_scale, bias=bias, **others)

    return multiply
