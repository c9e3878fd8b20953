"""Layers for `torch.nn` models."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from neve.ops.gemm.dense.linear import linear
from neve.ops.quant import formats
from neve.ops.quant.operand import packed_scale_layout
from neve.ops.quant.pack_weight import pack_weight
from neve.ops.quant.quantize import quantize
from neve.ops.quant.quantized import Quantized
from neve.runtime.checks import as_choice
from neve.runtime.tensors import follow_autocast

# Version 1 does not list the state's tensors.
__all__ = ["QuantizedLinear"]

_STATE_VERSION = 2
_HEADER = "_extra_state"
_BITS = ("data", "scale", "global_scale", "activation_scale")
_FORMAT_FIELDS = (*formats.Encoding._fields, "activations", "activation_block")


class QuantizedLinear(torch.nn.Module):
    """`torch.nn.Linear` for inference, with a quantised weight `[out_features, in_features]`, which it packs.

    Codes and scales are held as integers of the same bits, which `.to(dtype)` leaves alone.

    Args:
        weight: in any format.
        bias: `[out_features]`.
        activations: a format to quantise the input to. With None the weight alone is quantised.
        activation_block: what a scale of the input covers; by default a token, or the format's own block.
        activation_scale: a static scale for the input, as `quantize` takes it.

    Raises:
        ValueError, TypeError: if the tensors and the formats do not fit each other.
        UnsupportedError: if the weight is on a GPU, and no kernel serves it.
    """

    data: Tensor
    scale: Tensor
    global_scale: Tensor | None
    activation_scale: Tensor | None
    _like_weight: Tensor

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        activation_block: Sequence[int] | None = None,
        activation_scale: float | Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, Quantized):
            raise TypeError(f"weight must be a Quantized, not {type(weight).__name__}; from_linear quantises one")
        if len(weight.shape) != 2:
            raise ValueError(f"weight must be [out_features, in_features], but its shape is {list(weight.shape)}")
        if activations is None and (activation_block is not None or activation_scale is not None):
            raise ValueError("activation_block and activation_scale need activations, a format such as 'fp8'")
        weight = pack_weight(weight)
        if weight.scale_layout == "column":  # safetensors holds only contiguous tensors.
            weight = dataclasses.replace(weight, scale_layout="row")
        if activation_scale is not None:
            activation_scale = torch.as_tensor(activation_scale, dtype=torch.float32, device=weight.data.device)
        if activations is not None:
            as_choice("activations", activations, formats.FORMATS)
            if activation_block is None and activation_scale is None:
                activation_block = _usual_block(activations)
            activation_block = formats.as_block("activation_block", activation_block, activations)

        self.out_features, self.in_features = weight.shape
        self.activations, self.activation_block, self._encoding = activations, activation_block, weight.encoding
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self._check(weight, activation_scale)
        for name in ("data", "scale", "global_scale"):
            self.register_buffer(name, _as_bits(getattr(weight, name)))
        self.register_buffer("activation_scale", _as_bits(activation_scale))
        # It follows `.to(dtype)`, as the weight of a `Linear` would.
        dtype = weight.dtype if bias is None else bias.dtype
        self.register_buffer("_like_weight", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)

    @classmethod
    def from_linear(
        cls, layer: torch.nn.Linear, format: str, *, block: Sequence[int] | None = None, **options: Any
    ) -> Self:
        """Quantises a layer by rounding to nearest, with no calibration.

        Args:
            layer: which is left as it is.
            format: of the weight, as in `quantize`.
            block: what a scale covers. By default a row, 128 columns in INT4, or the format's own block.
            options: the keywords of `QuantizedLinear`.

        Returns:
            The new layer.

        Raises:
            ValueError, TypeError: for another kind of layer, or a format that does not fit its shape.
        """
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}")
        block = _usual_block(as_choice("format", format, formats.FORMATS)) if block is None else block
        return cls(quantize(layer.weight.detach(), format, block=block), layer.bias, **options)

    @classmethod
    def from_checkpoint(
        cls, layout: str, weight: Tensor, scale: Tensor, *, zeros: Tensor | None = None, group_size: int | None = None,
        g_idx: Tensor | None = None, bias: Tensor | None = None, global_scale: Tensor | None = None,
        shape: Sequence[int] | Tensor | None = None, **options: Any,
    ) -> Self:  # fmt: skip
        """Makes a layer from its tensors as a checkpoint has them.

        Args:
            layout, weight, scale, zeros, group_size, g_idx, global_scale, shape: as in `Quantized.from_checkpoint`.
            bias: `[out_features]`.
            options: the keywords of `QuantizedLinear`.

        Returns:
            The new layer.

        Raises:
            ValueError, TypeError: if the tensors do not fit the layout.
            UnsupportedError: for act-order, and for a width of codes that neve lacks.
        """
        packed = Quantized.from_checkpoint(
            layout,
            weight,
            scale,
            zeros=zeros,
            group_size=group_size,
            g_idx=g_idx,
            global_scale=global_scale,
            shape=shape,
        )
        return cls(packed, bias, **options)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """Makes a layer again from its `state_dict`.

        Args:
            state: of the layer, or of a model that holds it.
            prefix: what the layer's keys start with.

        Returns:
            The new layer.

        Raises:
            ValueError, TypeError: if a tensor is missing or in another dtype, or the state is from a later neve.
        """
        if missing := [prefix + name for name in (_HEADER, "data", "scale") if prefix + name not in state]:
            raise ValueError(f"state lacks {', '.join(missing)}, so it is no QuantizedLinear's")
        header = _read_header(state[prefix + _HEADER])
        if missing := [prefix + name for name in header.get("tensors", ()) if prefix + name not in state]:
            raise ValueError(f"state lacks {', '.join(missing)}, which the layer had when it was saved")
        _check_bits(state, prefix, header["format"])
        data, scale, global_scale, static, bias = (
            state.get(prefix + name) for name in ("data", "scale", "global_scale", "activation_scale", "bias")
        )
        weight = _from_bits(
            formats.Encoding(*(header[name] for name in formats.Encoding._fields)), data, scale, global_scale
        )
        options = {name: header[name] for name in ("activations", "activation_block")}
        return cls(weight, bias, **options, activation_scale=_as_floats(static))

    @property
    def weight(self) -> Quantized:
        return _from_bits(self._encoding, self.data, self.scale, self.global_scale, self._like_weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Multiplies by the weight, and adds the bias. Under autocast it casts x as `torch.nn.Linear` does.

        Args:
            x: `[..., in_features]`.

        Returns:
            `[..., out_features]`, in x's dtype.

        Raises:
            ValueError, TypeError: if x does not fit the weight.
            UnsupportedError: if x requires a gradient, or on a GPU is not bfloat16 or float16.
        """
        x, bias = follow_autocast(x), None if self.bias is None else follow_autocast(self.bias)
        return self._multiply(x, self.weight, bias, _as_floats(self.activation_scale))

    def extra_repr(self) -> str:
        format, block = self._encoding[:2]
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, format={format}, block={block}, activations={self.activations}"

    def get_extra_state(self) -> Tensor:
        """What the other tensors mean, as the bytes of a JSON object."""
        fields = dict(zip(_FORMAT_FIELDS, (*self._encoding, self.activations, self.activation_block), strict=True))
        tensors = [name for name in (*_BITS, "bias") if getattr(self, name) is not None]
        text = json.dumps({"version": _STATE_VERSION, **fields, "tensors": tensors})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        headers = _read_header(state), _read_header(self.get_extra_state())
        theirs, ours = ({name: header[name] for name in _FORMAT_FIELDS} for header in headers)
        if theirs | {"packing": ours["packing"]} != ours:
            raise ValueError(f"the state is of a layer {theirs}, but this one is {ours}: use from_state_dict")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        # torch would check the header only after it has overwritten the weight, and would cast the bits by value.
        encoding, scale = self._encoding, self.scale
        if prefix + _HEADER in state_dict:
            self.set_extra_state(state_dict[prefix + _HEADER])
            if prefix + "scale" in state_dict:
                encoding, scale = self._in_packing(_read_header(state_dict[prefix + _HEADER])["packing"])
        _check_bits(state_dict, prefix, self._encoding.format)
        for name in _BITS:
            theirs, ours = state_dict.get(prefix + name), scale if name == "scale" else getattr(self, name)
            if theirs is not None and (ours is None or (theirs.shape != ours.shape and ours.numel() != 1)):
                ours_has = "has none" if ours is None else f"has {list(ours.shape)}"
                raise ValueError(
                    f"{prefix}{name} is {list(theirs.shape)}, but this layer {ours_has}: use from_state_dict"
                )
        self._encoding, self.scale = encoding, scale
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _in_packing(self, packing: int) -> tuple[formats.Encoding, Tensor]:
        """The encoding and the room for scales that a state needs. Its values chose its packing, as ours did ours."""
        format, block, layout, own = self._encoding
        if packing == own:
            return self._encoding, self.scale
        formats.check_packing(packing, format, block, layout)
        if not packing:
            raise ValueError("the state's weight is not packed, so it is no QuantizedLinear's")
        room = packed_scale_layout("weight", (self.out_features, self.in_features), format, block, packing)
        return self._encoding._replace(packing=packing), self.scale.new_empty(room.shape)

    def _multiply(self, x: Tensor, weight: Quantized, bias: Tensor | None, static: Tensor | None) -> Tensor:
        if self.activations is None:
            return linear(x, weight, bias=bias)
        # Codes without a NaN show a token that is not finite by its scale, which must then be the token's own.
        has_nan = formats.FORMATS[self.activations].code in (formats.E4M3, formats.E5M2)
        block = self.activation_block
        if not has_nan and block is None and static is not None:
            block, static = (1, -1), static.reshape(())
        codes = quantize(x, self.activations, block=block, scale=static, scale_layout="column")
        result = linear(codes, weight, bias=bias, out_dtype=x.dtype)
        if has_nan or (block is not None and block[0] == 1):
            return result
        return result.masked_fill_(~x.isfinite().all(-1, keepdim=True), torch.nan)

    def _check(self, weight: Quantized, static: Tensor | None) -> None:
        """Checks the weight by a call with no rows, while the tensors still have their dtypes."""
        with torch.no_grad():
            x = torch.empty(0, self.in_features, dtype=torch.bfloat16, device=weight.data.device)
            self._multiply(x, weight, self.bias, static)


def _usual_block(format: str) -> formats.Block:
    return formats.FORMATS[format].block or (1, 128 if format == "int4" else -1)


def _as_bits(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.detach().view(torch.int32 if tensor.itemsize == 4 else torch.uint8).contiguous()


def _as_floats(bits: Tensor | None) -> Tensor | None:
    return None if bits is None else bits.view(torch.float32)


def _check_bits(state: Mapping[str, Tensor], prefix: str, format: Any) -> None:
    has_byte_scales = formats.FORMATS[as_choice("format", format, formats.FORMATS)].block is not None
    for name in _BITS:
        dtype = torch.uint8 if name == "data" or (name == "scale" and has_byte_scales) else torch.int32
        if prefix + name in state and state[prefix + name].dtype != dtype:
            found = state[prefix + name].dtype
            raise TypeError(
                f"{prefix}{name} must be the {dtype} bits that a QuantizedLinear saved, not {found}: "
                "give a checkpoint's own tensors to Quantized"
            )


def _from_bits(
    encoding: formats.Encoding, data: Any, scale: Any, global_scale: Tensor | None, dtype: torch.dtype = torch.bfloat16
) -> Quantized:
    format, block, layout, packing = encoding
    stored = formats.FORMATS[as_choice("format", format, formats.FORMATS)]
    return Quantized(
        data.view(getattr(torch, formats.CODES[stored.code].dtype)), scale.view(getattr(torch, stored.scale_dtype)),
        format=format, block=block, global_scale=_as_floats(global_scale), scale_layout=layout, packing=packing,
        dtype=dtype,
    )  # fmt: skip


def _read_header(header: Tensor) -> dict[str, Any]:
    try:
        fields = dict(json.loads(bytes(header.tolist())))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{_HEADER} is not a QuantizedLinear's: {error}") from None
    if (version := fields.get("version")) not in (1, _STATE_VERSION):
        raise ValueError(f"the state has version {version}; this release of neve reads up to {_STATE_VERSION}")
    if missing := [name for name in _FORMAT_FIELDS if name not in fields]:
        raise ValueError(f"{_HEADER} is not a QuantizedLinear's: it lacks {', '.join(missing)}")
    return fields
