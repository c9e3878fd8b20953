"""A quantised tensor."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from neve.ops.quant import formats
from neve.runtime.rules import as_choice

TENSORS = ("data", "scale", "zeros", "global_scale")


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes and their scales. An element is its code times its block's scale, times `global_scale` if there is one.

    Args:
        data: the codes. Those of 4 and 6 bits share the bytes of a uint8 tensor.
        scale: one for each block, or a scalar.
        format: "fp8", "fp8_e5m2", "int8", "int4", "fp6", "nvfp4", "mxfp4" or "mxfp8".
        block: the `(rows, columns)` that a scale covers, -1 meaning all. None is the whole tensor, or the format's own.
        zeros: INT4's zero points, in uint8 and shaped like `scale`, which are taken from the codes. None is 8.
        scale_layout: "row", "column" or "swizzled".
        packing: 0, or the version of the order in which `pack_weight` wrote `data` and `scale`.

    The tensors' shapes are checked where they are used.
    """

    data: Tensor
    scale: Tensor
    _: KW_ONLY
    format: str
    block: formats.Block | None = None
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    scale_layout: str = "row"
    packing: int = 0

    def __post_init__(self) -> None:
        format = as_choice("format", self.format, formats.FORMATS)
        formats.as_scale_layout(self.scale_layout, format)
        object.__setattr__(self, "block", formats.as_block("block", self.block, format))
        formats.check_packing(self.packing, format, self.block, self.scale_layout)
        if self.zeros is not None and (format != "int4" or self.packing):
            raise ValueError("zeros must be None, as only int4 that is not packed has them")
        # Checkpoints hold these bytes under either type.
        if getattr(self.data, "dtype", None) == torch.float4_e2m1fn_x2:
            object.__setattr__(self, "data", self.data.view(torch.uint8))
        if formats.FORMATS[format].block and getattr(self.scale, "dtype", None) == torch.uint8:
            object.__setattr__(self, "scale", self.scale.view(getattr(torch, formats.FORMATS[format].scale_dtype)))

    @staticmethod
    def from_checkpoint(
        layout: str, weight: Tensor, scale: Tensor, *, zeros: Tensor | None = None, group_size: int | None = None,
        g_idx: Tensor | None = None,
    ) -> "Quantized":  # fmt: skip
        """A packed INT4 weight `[N, K]`, from a layer's tensors as a checkpoint has them.

        Args:
            layout: "awq", "gptq", "gptq_v2" or "compressed-tensors".
            zeros: the packed zero points; None for a symmetric checkpoint.
            group_size: needed only where K is not the number of groups times a power of two. -1 is all of K.
            g_idx: the group of each column, which must be in order.
        """
        from neve.ops.quant.checkpoints import read_checkpoint  # It imports this module.

        return read_checkpoint(layout, weight, scale, zeros, group_size, g_idx)

    @property
    def encoding(self) -> formats.Encoding:
        return formats.Encoding(self.format, self.block, self.scale_layout, self.packing)

    @property
    def shape(self) -> torch.Size:
        """Of the tensor that it stands for."""
        bits = formats.CODES[formats.FORMATS[self.format].code].bits
        return torch.Size((*self.data.shape[:-1], self.data.shape[-1] * 8 // bits))


def _tensors(x: Quantized) -> tuple[list[tuple[Any, Any]], Any]:
    names = [*TENSORS[:2], *(name for name in TENSORS[2:] if getattr(x, name) is not None)]
    return [(pytree.GetAttrKey(name), getattr(x, name)) for name in names], [names, *x.encoding]


def _flatten(x: Quantized) -> tuple[list[Any], Any]:
    named, context = _tensors(x)
    return [tensor for _, tensor in named], context


def _unflatten(leaves: Any, context: Any) -> Quantized:
    names, *encoding = context
    return Quantized(**dict(zip([*names, *formats.Encoding._fields], [*leaves, *encoding], strict=True)))


pytree.register_pytree_node(
    Quantized, _flatten, _unflatten, serialized_type_name="neve.Quantized", flatten_with_keys_fn=_tensors
)
