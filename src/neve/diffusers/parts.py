"""What the fused blocks are made of. Each part raises `UnsupportedError` for a layer that it does not know."""

from typing import Any, cast

import torch
from diffusers.models import activations, attention, normalization
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

import neve
from neve.nn.linear import QuantizedLinear
from neve.nn.serving import are_for_inference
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


def multiply(layer: Any, x: Rows) -> Tensor:
    result: Tensor = (
        layer(x) if isinstance(x, Tensor) else neve.linear(x, layer.weight, bias=layer.bias, out_dtype=x.dtype)
    )
    return result


def shared_input(x: Tensor, *layers: Any) -> Rows:
    """x, quantised once for all the layers."""
    format = input_format(*layers)
    return neve.quantize(x.contiguous(), format["quant"], block=format["quant_block"]) if format else x


class Stream:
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
        if self._pending is None:
            return cast(Rows, operators[0](self._x, **options))
        y, gate = self._pending
        if not self._is_own:
            self._x, y = (y, self._x) if gate is None else (self._x.clone(), y)
        self._is_own, self._pending = True, None
        return cast(Rows, operators[1](y, self._x, gate=gate, **options))

    def result(self) -> Tensor:
        if self._pending is not None:
            y, gate = self._pending
            self._x = y.add_(self._x) if gate is None else torch.addcmul(self._x, y, gate, out=y)
            self._is_own, self._pending = True, None
        return self._x


def norm_eps(norm: Any, kinds: tuple[type, ...] = (*_LAYER_NORMS, *_RMS_NORMS)) -> float:
    is_plain = type(norm) in kinds and len(getattr(norm, "normalized_shape", None) or norm.dim) == 1
    if not is_plain or norm.eps is None or (type(norm) in _RMS_NORMS and getattr(norm, "bias", None) is not None):
        raise neve.UnsupportedError(f"its {type(norm).__name__} is not a norm that neve knows")
    return float(norm.eps)


def normalize_and_turn(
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


def feed_forward(layer: Any, stream: Stream, norm: Any, scale: Tensor, shift: Tensor, gate: Tensor) -> None:
    if type(layer) is not attention.FeedForward or type(layer.net[0]) is not activations.GELU:
        stream.add(layer(stream.normalized(norm, scale=scale, shift=shift)), gate)
        return
    up, down = layer.net[0].proj, layer.net[2]
    x, kind = stream.normalized(norm, up, scale=scale, shift=shift), activation_kind(layer.net[0])
    is_plain = type(up) is torch.nn.Linear and up.bias is not None and kind == "gelu_tanh"
    if is_plain and isinstance(x, Tensor) and x.is_cuda and are_for_inference(x, up.weight, up.bias):
        hidden: Rows = linear_with_gelu_tanh(x, up.weight, up.bias)
    else:
        hidden = neve.activation(multiply(up, x), kind, **input_format(down))
    stream.add(multiply(down, hidden), gate)
