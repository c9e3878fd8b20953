"""A quantised tensor."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from neve.ops.quant import formats
from neve.runtime.rules import as_choice


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes and their scales. An element is its code times its block's scale, times `global_scale` if there is one.

    Args:
        data: the codes. FP4 and FP6 are packed in uint8.
        scale: one for each block, or a scalar.
        format: "fp8", "fp8_e5m2", "int8", "fp6", "nvfp4", "mxfp4" or "mxfp8".
        block: the `(rows, columns)` that a scale covers, -1 meaning all. None is the whole tensor, or the format's own.
        scale_layout: "row", "column" or "swizzled".

    The tensors' shapes are checked where they are used.
    """

    data: Tensor
    scale: Tensor
    _: KW_ONLY
    format: str
    block: formats.Block | None = None
    global_scale: Tensor | None = None
    scale_layout: str = "row"

    def __post_init__(self) -> None:
        format = as_choice("format", self.format, formats.FORMATS)
        formats.as_scale_layout(self.scale_layout, format)
        object.__setattr__(self, "block", formats.as_block("block", self.block, format))
        # Checkpoints hold these bytes under either type.
        if getattr(self.data, "dtype", None) == torch.float4_e2m1fn_x2:
            object.__setattr__(self, "data", self.data.view(torch.uint8))
        if formats.FORMATS[format].block and getattr(self.scale, "dtype", None) == torch.uint8:
            object.__setattr__(self, "scale", self.scale.view(getattr(torch, formats.FORMATS[format].scale_dtype)))

    @property
    def shape(self) -> torch.Size:
        """Of the tensor that it stands for."""
        bits = formats.CODES[formats.FORMATS[self.format].code].bits
        return torch.Size((*self.data.shape[:-1], self.data.shape[-1] * 8 // bits))


def _tensors(x: Quantized) -> tuple[list[tuple[Any, Any]], Any]:
    names = ("data", "scale") if x.global_scale is None else ("data", "scale", "global_scale")
    return [(pytree.GetAttrKey(name), getattr(x, name)) for name in names], [x.format, x.block, x.scale_layout]


def _flatten(x: Quantized) -> tuple[list[Any], Any]:
    named, context = _tensors(x)
    return [tensor for _, tensor in named], context


def _unflatten(leaves: Any, context: Any) -> Quantized:
    (data, scale, *rest), (format, block, layout) = leaves, context
    return Quantized(data, scale, format=format, block=block, global_scale=next(iter(rest), None), scale_layout=layout)


pytree.register_pytree_node(
    Quantized, _flatten, _unflatten, serialized_type_name="neve.Quantized", flatten_with_keys_fn=_tensors
)
