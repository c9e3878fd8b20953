"""Makes one layer of linear layers that share an input, such as q, k and v, without a second copy of their weights."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neve.nn.linear import QuantizedLinear
from neve.ops.quant.formats import SWIZZLE_TILE
from neve.ops.quant.quantized import Quantized


class Matrix(NamedTuple):
    """What a fused operator takes in place of a linear layer."""

    weight: Tensor | Quantized
    bias: Tensor | None


def as_matrix(layer: Any) -> Matrix | None:
    """None for a layer that does more than multiply by its weight and add its bias."""
    if isinstance(layer, Matrix):
        return layer
    if type(layer) is QuantizedLinear:
        is_plain = layer.activations is None and layer.column_order is None
    else:
        is_plain = type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter
    return Matrix(layer.weight, layer.bias) if is_plain else None


@torch.no_grad()
def join(layers: Sequence[Any]) -> Any:
    """A `Matrix` or a layer that gives the layers' results side by side, or None if there is none."""
    if len(layers) == 1:
        return layers[0]
    if all(type(layer) is QuantizedLinear for layer in layers):
        return _join_quantized(layers)
    matrices: list[Any] = [as_matrix(layer) for layer in layers]
    if any(matrix is None or isinstance(matrix.weight, Quantized) for matrix in matrices):
        return None
    weight, bias = (_one_after_another(tensors) for tensors in zip(*matrices, strict=True))
    lacks_bias = bias is None and any(matrix.bias is not None for matrix in matrices)
    return None if weight is None or lacks_bias else Matrix(weight, bias)


def _join_quantized(layers: Sequence[QuantizedLinear]) -> QuantizedLinear | None:
    """The codes are shared with the layers. The scales are a copy, as their layouts do not all go by rows."""
    first, weights = layers[0], [layer.weight for layer in layers]
    if not all(_reads_alike(first, layer) for layer in layers[1:]):
        return None
    encoding = weights[0].encoding
    if encoding.block is None or encoding.block[0] == -1:
        if encoding.packing:
            return None
        # Each row gets scales of its own.
        scales = [layer.scale.reshape(1, -1).expand(layer.out_features, -1) for layer in layers]
        scale, encoding = torch.cat(scales), encoding._replace(block=(1, (encoding.block or (-1, -1))[1]))
    else:
        rows = SWIZZLE_TILE[0] if encoding.scale_layout == "swizzled" else encoding.block[0]
        if any(layer.out_features % rows for layer in layers[:-1]):
            return None
        scale = torch.cat([layer.scale for layer in layers], -1 if encoding.format == "int4" else 0)
    data, bias = (_one_after_another([getattr(layer, name) for layer in layers]) for name in ("data", "bias"))
    if data is None or (bias is None and any(layer.bias is not None for layer in layers)):
        return None
    joined = copy.copy(first)
    joined._buffers = first._buffers | {"data": data, "scale": scale}
    joined._parameters = {}
    vars(joined).update(bias=bias, out_features=len(data), _encoding=encoding)
    return joined


def _reads_alike(first: QuantizedLinear, other: QuantizedLinear) -> bool:
    if any(getattr(first, name) != getattr(other, name) for name in ("_encoding", "activations", "activation_block")):
        return False
    pairs = (
        (getattr(first, name), getattr(other, name)) for name in ("global_scale", "activation_scale", "column_order")
    )
    return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)


def _one_after_another(tensors: Sequence[Any]) -> Tensor | None:
    """A tensor of all their rows. Unless they lie so already, they are moved into one, and stay views of it."""
    first = tensors[0]
    if any(
        x is None or (x.dtype, x.device, x.shape[1:]) != (first.dtype, first.device, first.shape[1:]) for x in tensors
    ):
        return None
    shape = (sum(map(len, tensors)), *first.shape[1:])
    if not _lie_in_order(tensors):
        # Tensors that are parts of a larger buffer, such as a sharding library's, must stay in it.
        if any(x.is_cuda and x.untyped_storage().nbytes() != x.nbytes for x in tensors):
            return None
        with torch.inference_mode(first.is_inference()), torch.no_grad():
            for x, rows in zip(tensors, torch.cat(list(tensors)).split(list(map(len, tensors))), strict=True):
                x.data = rows
    whole: Tensor = first.detach().flatten().as_strided([torch.Size(shape).numel()], [1]).view(shape)
    return whole


def _lie_in_order(tensors: Sequence[Tensor]) -> bool:
    storage, address = tensors[0].untyped_storage().data_ptr(), tensors[0].data_ptr()
    for x in tensors:
        if not x.is_contiguous() or x.data_ptr() != address or x.untyped_storage().data_ptr() != storage:
            return False
        address += x.nbytes
    return True
