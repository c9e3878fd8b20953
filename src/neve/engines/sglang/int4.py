"""SGLang's INT4 linear layers of AWQ, GPTQ and compressed-tensors, on `neve.linear` in Marlin's place."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import neve
from neve.engines import products

_QUANTIZATION = "sglang.srt.layers.quantization"
_SCHEMES = {
    "awq": f"{_QUANTIZATION}.awq.schemes.awq_marlin.AWQMarlinLinearScheme",
    "gptq": f"{_QUANTIZATION}.gptq.schemes.gptq_marlin.GPTQMarlinLinearScheme",
    "compressed-tensors": f"{_QUANTIZATION}.compressed_tensors.schemes.compressed_tensors_wNa16.CompressedTensorsWNA16",
}


def hooks(linear: Callable[..., Tensor]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for layout, scheme in _SCHEMES.items():
        found[f"{scheme}.process_weights_after_loading"] = functools.partial(_pack, layout)
        found[f"{scheme}.apply_weights"] = functools.partial(_multiply, linear)
    return found


def _pack(layout: str, theirs: Callable[..., None], scheme: Any, layer: Any) -> None:
    if layout == "compressed-tensors":
        codes, scale, zeros = layer.weight_packed, layer.weight_scale, getattr(layer, "weight_zero_point", None)
        config, has_act_order, rows = scheme, scheme.has_g_idx, len(scale)
    else:
        # Marlin takes GPTQ only if it is symmetric.
        codes, scale, zeros = layer.qweight, layer.scales, layer.qzeros if layout == "awq" else None
        config, rows = scheme.quant_config, scale.shape[1]
        has_act_order = layout == "gptq" and config.desc_act
    columns = codes.numel() * config.pack_factor // rows
    if config.pack_factor != 8 or has_act_order or not products.is_served_in_int4(rows, columns, config.group_size):
        theirs(scheme, layer)
        return
    weight = neve.Quantized.from_checkpoint(
        layout, codes.data, scale.data, zeros=None if zeros is None else zeros.data, group_size=config.group_size
    )
    options = {"block": weight.block, "int4_packing": weight.packing}
    products.took_linear(scale.dtype, weight.data, weight.scale, **options)
    codes.data, scale.data = weight.data, weight.scale
    layer.neve_int4 = codes, scale, options


def _multiply(
    linear: Callable[..., Tensor], theirs: Callable[..., Tensor], scheme: Any, layer: Any, x: Tensor,
    bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if not hasattr(layer, "neve_int4"):
        return theirs(scheme, layer, x, bias)
    codes, scale, options = layer.neve_int4
    return linear(x, codes, scale, bias=bias, **options)
