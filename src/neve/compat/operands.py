"""The peers' operands of products, as neve's."""

import torch
from torch import Tensor

from neve.ops.quant.formats import FORMATS, scale_layout_of
from neve.ops.quant.quantized import Quantized

_FORMATS = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2", torch.int8: "int8"}
ROW, GROUP, TILE = (1, -1), (1, 128), (128, 128)


def format_of(name: str, codes: Tensor) -> str:
    if codes.dtype not in _FORMATS:
        raise TypeError(f"{name} must be {' or '.join(map(str, _FORMATS))}, not {codes.dtype}")
    return _FORMATS[codes.dtype]


def weight_of(b: Tensor) -> Tensor:
    """`[..., K, N]` as `[..., N, K]`. One that is not column-major is copied."""
    return b.mT if b.stride(-2) == 1 else b.mT.contiguous()


def scaled(name: str, codes: Tensor, scale: Tensor | None, block: tuple[int, int] | None = None) -> Quantized:
    """Without a block there is one scale, by default 1."""
    if scale is None:
        scale = codes.new_ones((), dtype=torch.float32)
    if block is None and scale.numel() == 1:
        scale = scale.reshape(())
    return Quantized(codes, scale, format=format_of(name, codes), block=block)


def swizzled(name: str, codes: Tensor, scale: Tensor, format: str, global_scale: Tensor | None = None) -> Quantized:
    """Wraps codes and the bytes of their swizzled scales, which callers hold in any shape and dtype."""
    per_byte = 1 if format == "mxfp8" else 2
    shape = scale_layout_of(
        (*codes.shape[:-1], codes.shape[-1] * per_byte), format, FORMATS[format].block, "swizzled"
    ).shape
    if scale.nbytes != torch.Size(shape).numel():
        raise ValueError(f"{name} must hold {list(shape)} swizzled bytes, but has {scale.nbytes}")
    return Quantized(
        codes, scale.reshape(-1).view(torch.uint8).view(*shape), format=format, scale_layout="swizzled",
        global_scale=None if global_scale is None else global_scale.reshape(()),
    )  # fmt: skip
