"""What the fused blocks are made of. Each part raises `UnsupportedError` for a layer that it does not know."""

import dataclasses
from typing import Any, cast

import torch
from diffusers.models import activations, attention, normalization
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

import neve
from neve.nn.linear import QuantizedLinear
from neve.nn.serving import are_for_inference
from neve.ops.extras.gated_sum import gated_sum
from neve.ops.quant.quantized import Quantized
from neve.runtime.torch_private import linear_with_gelu_tanh

Rows = Tensor | Quantized
_LAYER_NORMS = (torch.nn.LayerNorm, normalization.FP32LayerNorm)
_RMS_NORMS = (torch.nn.RMSNorm, normalization.RMSNorm)


def input_format(*layers: Any) -> dict[str, Any]:
    """The keywords with which a row operator quantises for these layers, if they would all do that alike."""
    formats = set()
    for layer in layers:
        is_dynamic = type(layer) is QuantizedLinear and layer.activation_scale is None and layer.column_order is None
        formats.add((layer.activations, layer.activation_block) if is_dynamic else (None, None))
    format, block = formats.pop() if len(formats) == 1 else (None, None)
    return {"quant": format, "quant_block": block} if format and block and block[0] == 1 else {}


def multiply(layer: Any, x: Rows, out: Tensor | None = None) -> Tensor:
    if isinstance(x, Quantized) or (out is not None and _is_plain(layer, x)):
        return neve.linear(x, layer.weight, bias=layer.bias, out_dtype=x.dtype, out=out)
    result: Tensor = layer(x)
    return result if out is None else out.copy_(result)


def multiply_and_activate(layer: Any, x: Rows, kind: str, **format: Any) -> Rows:
    has_epilogue = kind == "gelu_tanh" and not format
    if has_epilogue and isinstance(x, Tensor) and x.is_cuda and _is_plain(layer, x) and layer.bias is not None:
        return linear_with_gelu_tanh(x, layer.weight, layer.bias)
    return cast(Rows, neve.activation(multiply(layer, x), kind, **format))


def format_of_parts(layer: Any) -> dict[str, Any]:
    """`input_format` for `multiply_joined`, which can cut only a weight with a scale for each row."""
    format = input_format(layer)
    return format if format and format["quant_block"] == layer.weight.block == (1, -1) else {}


def multiply_joined(layer: Any, first: Tensor, second: Rows) -> Tensor:
    """`layer(cat([first, second], -1))`. Two products are faster than a pass that joins their inputs."""
    width, weight = first.shape[-1], layer.weight
    if isinstance(second, Quantized):
        weights = [dataclasses.replace(weight, data=codes) for codes in weight.data.tensor_split([width], 1)]
        result = neve.linear(second, weights[1], bias=layer.bias, out_dtype=first.dtype)
        neve.add_linear_(result, shared_input(first, layer), weights[0])
    elif _is_plain(layer, first):
        result = neve.linear(second, weight[:, width:], bias=layer.bias)
        neve.add_linear_(result.flatten(0, -2), first.flatten(0, -2), weight[:, :width])
    else:
        result = layer(torch.cat([first, second], -1))
    return result


def _is_plain(layer: Any, x: Tensor) -> bool:
    if type(layer) is not torch.nn.Linear or (x.dtype == torch.float32 and x.is_cuda):
        return False
    return are_for_inference(x, *layer.parameters())


def shared_input(x: Tensor, *layers: Any) -> Rows:
    """x, quantised once for all the layers."""
    format = input_format(*layers)
    return neve.quantize(x.contiguous(), format["quant"], block=format["quant_block"]) if format else x


class ResidualStream:
    """A block's residual stream. A sum waits for the norm that follows it, and the block's input is never written."""

    def __init__(self, x: Tensor) -> None:
        self._x, self._is_own = x if x.stride(-1) == 1 else x.contiguous(), False
        self._pending: tuple[Tensor, Tensor | None] | None = None

    def add(self, y: Tensor, gate: Tensor | None = None) -> None:
        """Adds `y * gate`, and may overwrite y."""
        self.result()
        self._pending = y, gate

    def normalized(self, norm: Any, *readers: Any, scale: Tensor | None = None, shift: Tensor | None = None) -> Rows:
        """`norm(x) * (1 + scale) + shift`, in the form that the linear layers which read it want."""
        if type(norm) is torch.nn.Identity and scale is None:
            return shared_input(self.result(), *readers)
        options = {
            "eps": norm_eps(norm),
            "weight": norm.weight,
            "scale": scale,
            "shift": shift,
            **input_format(*readers),
        }
        operators: Any = neve.rms_norm, neve.add_rms_norm_
        if type(norm) in _LAYER_NORMS:
            operators, options["bias"] = (neve.layer_norm, neve.add_layer_norm_), norm.bias
        if self._pending is None or (not self._is_own and self._pending[1] is not None):
            return cast(Rows, operators[0](self.result(), **options))
        y, gate = self._pending
        if not self._is_own:
            self._x, y = y, self._x
        self._is_own, self._pending = True, None
        return cast(Rows, operators[1](y, self._x, gate=gate, **options))

    def result(self) -> Tensor:
        if self._pending is not None:
            y, gate = self._pending
            self._x = gated_sum(y, self._x, gate, out=y)
            self._is_own, self._pending = True, None
        return self._x


def norm_eps(norm: Any, kinds: tuple[type, ...] = (*_LAYER_NORMS, *_RMS_NORMS)) -> float:
    is_plain = type(norm) in kinds and len(getattr(norm, "normalized_shape", None) or norm.dim) == 1
    if not is_plain or norm.eps is None or (type(norm) in _RMS_NORMS and getattr(norm, "bias", None) is not None):
        raise neve.UnsupportedError(f"its {type(norm).__name__} is not a norm that neve knows")
    return float(norm.eps)


def normalize_and_rotate(
    norm: Any, x: Tensor, tables: Any = None, interleaved: bool = True, out: Tensor | None = None
) -> Tensor:
    """The RMSNorm of queries or keys, and with tables their RoPE."""
    options: dict[str, Any] = {"eps": norm_eps(norm, _RMS_NORMS), "out": out}
    if tables is None:
        rows: Tensor = neve.rms_norm(x, norm.weight, **options)
    else:
        cos, sin = (table.to(x.device, torch.float32 if table.itemsize == 8 else None) for table in tables)
        rows = neve.rms_norm_rope(x, norm.weight, cos, sin, interleaved=interleaved, **options)
    return rows


def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_parallel: bool = True) -> Tensor:
    """By the layer's own back end. The heads lie side by side in the tensors' last dimension."""
    processor, (q, k, v) = layer.processor, (x.unflatten(2, (layer.heads, -1)) for x in (q, k, v))
    result: Any = dispatch_attention_fn(
        q, k, v, attn_mask=mask, backend=processor._attention_backend,
        parallel_config=processor._parallel_config if is_parallel else None,
    )  # fmt: skip
    joined: Tensor = result.flatten(2).to(q.dtype)
    return joined


def activation_kind(layer: Any) -> str:
    if type(layer) not in (torch.nn.GELU, activations.GELU):
        raise neve.UnsupportedError(f"its {type(layer).__name__} is not GELU")
    return "gelu_tanh" if layer.approximate == "tanh" else "gelu"


def feed_forward(layer: Any, stream: ResidualStream, norm: Any, scale: Tensor, shift: Tensor, gate: Tensor) -> None:
    if type(layer) is not attention.FeedForward or type(layer.net[0]) is not activations.GELU:
        stream.add(layer(stream.normalized(norm, scale=scale, shift=shift)), gate)
        return
    up, down = layer.net[0].proj, layer.net[2]
    x, kind = stream.normalized(norm, up, scale=scale, shift=shift), activation_kind(layer.net[0])
    stream.add(multiply(down, multiply_and_activate(up, x, kind, **input_format(down))), gate)
