"""Operands for `linear`, with the values that they stand for."""

import dataclasses
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import neve
from neve.ops.gemm import forms
from neve.ops.gemm.grouped import tiling
from neve.ops.gemm.kernels import GROUPED_LINEAR
from neve.ops.gemm.tiles import tiles_of
from neve.ops.quant import formats, reference
from tests.support.accuracy import assert_within_bound
from tests.support.memory import Embedded, poisoned, poisoned_allocations

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROW, GROUP, BLOCK = (1, -1), (1, 128), (128, 128)


class Side(NamedTuple):
    format: str | torch.dtype
    block: tuple[int, int] | None = None
    layout: str = "row"
    packed: bool = False
    zeros: bool = False

    def __str__(self):
        block = "x".join(map(str, self.block or ())).replace("-1", "all")
        words = str(self.format).removeprefix("torch."), block, self.layout * (self.layout != "row")
        return "_".join(filter(None, [*words, "packed" * self.packed, "zeros" * self.zeros]))

    def exact(self, *shape):
        """Sparse codes of -1, 0 and 1 under powers of two, and their values, worked out here."""
        values = (torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.5)).float()
        if not isinstance(self.format, str):
            return values.to(self.format), values.double()
        own, block = formats.FORMATS[self.format], formats.as_block("block", self.block, self.format)
        scale = 2.0 ** torch.randint(-1, 2, formats.scale_layout_of(shape, self.format, block, "row").shape)
        values /= 16 if self.format == "fp6" else 1
        data, zeros = reference.encode(values, own.code), None
        if self.zeros:
            zeros = torch.randint(1, 15, scale.shape, dtype=torch.uint8)
            data = reference.join_nibbles((values + _spread(zeros, block, shape)).to(torch.uint8))
        values = values.double() * _spread(scale, block, shape)
        scale, global_scale = scale.to(getattr(torch, own.scale_dtype)), None
        if self.format == "nvfp4":
            global_scale, values = torch.tensor(0.5), values / 2
        if self.layout != "row":
            scale = reference.swizzle(scale) if self.layout == "swizzled" else scale.mT.contiguous().mT
        options = {"block": block, "zeros": zeros, "global_scale": global_scale, "scale_layout": self.layout}
        return self._finish(neve.Quantized(data, scale, format=self.format, **options)), values

    def of(self, values):
        """Real values rounded to this form, and what they then stand for."""
        if not isinstance(self.format, str):
            return values.to(self.format), values.to(self.format).double()
        rounded = neve.quantize(values, self.format, block=self.block, scale_layout=self.layout)
        if self.zeros:
            zeros = torch.randint(16, rounded.scale.shape, dtype=torch.uint8, device=values.device)
            rounded = dataclasses.replace(rounded, zeros=zeros)
        return self._finish(rounded), neve.dequantize(rounded, dtype=FP32).double()

    def _finish(self, operand):
        return neve.pack_weight(operand) if self.packed else operand


def _spread(scale, block, shape):
    """A scale for each element."""
    if block is None:
        return scale
    down, across = (
        torch.arange(size) // (size if side == -1 else side) for side, size in zip(block, shape[-2:], strict=True)
    )
    return scale[..., down, :][..., across]


def on(device, operands):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), operands)


def multiply(device, x, w, dtype, bias=None, margin=8, **options):
    """Into NaN, between guards, with NaN for scratch."""
    out = Embedded(poisoned((*x.shape[:-1], w.shape[-2]), dtype, device), margin=margin)
    with poisoned_allocations():
        neve.linear(*on(device, (x, w)), bias=on(device, bias), out=out.view, **options)
    out.assert_guards_intact()
    return out.view


def product(x, w, bias=None):
    return x @ w.mT + (0 if bias is None else bias.to(x)[:, None] if bias.dim() == 2 else bias.to(x))


def assert_exact(device, x, w, dtype=BF16, bias=None, **options):
    """For what `Side.exact` returns: the exact product, rounded once."""
    result = multiply(device, x[0], w[0], dtype, bias, **options)
    torch.testing.assert_close(result.cpu(), product(x[1], w[1], bias).to(dtype), rtol=0, atol=0)


def assert_accurate(device, x, w, dtype=BF16, bias=None, **options):
    """For what `Side.of` returns. Plain PyTorch would dequantise both sides to 16 bits first."""
    result = multiply(device, x[0], w[0], dtype, bias, **options).to(x[1].device)
    half = next((side.dtype for side, _ in (x, w) if isinstance(side, torch.Tensor)), FP16 if dtype == FP16 else BF16)
    plain = product(x[1].to(half).float(), w[1].to(half).float(), bias).to(dtype)
    if dtype == FP32 and torch.cuda.is_available():  # Only then does it show that tensor cores truncate their sums.
        left, right = (values.to("cuda", half) for _, values in (x, w))
        plain = torch.mm(left, right.T, out_dtype=FP32).to(plain.device) + (0 if bias is None else bias)
    x_format, w_format = (getattr(side, "format", "") for side, _ in (x, w))
    in_fp8 = x_format.startswith("fp8") and w_format.startswith(("fp8", "fp6"))
    in_fp8 |= x_format == "fp8" and w_format in ("mxfp4", "int4") and w[0].block != (1, 32) * (w_format == "int4")
    assert_within_bound(
        result, product(x[1], w[1], bias), plain, 2**-11 * product(x[1].abs(), w[1].abs()) if in_fp8 else 0
    )


INT4 = Side("int4", GROUP, packed=True, zeros=True)
INT4_PAIRED = Side("int4", (1, 32), packed=True)
FP8_BLOCKS = Side("fp8", GROUP, "column"), Side("fp8", BLOCK)
W4A8 = [
    (Side("fp8", ROW), Side("mxfp4", packed=True)),
    (Side("fp8", GROUP), Side("mxfp4")),
    (Side("fp8", GROUP, "column"), INT4),
    (Side("fp8"), Side("int4", GROUP)),
]

# Between them these reach every variant of the kernel.
PAIRS = [
    *((Side(dtype), Side(dtype)) for dtype in (BF16, FP16)),
    (Side("fp8"), Side("fp8")),
    (Side("fp8_e5m2", ROW), Side("fp8", ROW)),
    (Side("fp8"), Side("fp8_e5m2", ROW)),
    (Side("fp8_e5m2", ROW), Side("fp8_e5m2")),
    (Side("int8", ROW), Side("int8", ROW)),
    FP8_BLOCKS,
    (Side("fp8_e5m2", GROUP), Side("fp8", BLOCK, "column")),
    (Side("fp8", BLOCK), Side("fp8_e5m2", ROW)),
    (Side("fp8_e5m2", ROW), Side("fp8_e5m2", (1, 256))),
    (Side("int8", GROUP), Side("int8", BLOCK)),
    *((Side(dtype), INT4) for dtype in (BF16, FP16)),
    (Side(BF16), INT4._replace(block=(1, 32))),
    (Side(FP16), INT4._replace(block=(1, 64))),
    *((Side(dtype), INT4_PAIRED) for dtype in (BF16, FP16)),
    (Side(BF16), Side("mxfp4", packed=True)),
    (Side(FP16), Side("mxfp4")),
    (Side(BF16), Side("nvfp4", layout="swizzled")),
    (Side(FP16), Side("nvfp4", packed=True)),
    (Side(BF16), Side("fp8", BLOCK)),
    (Side(FP16), Side("fp8", ROW)),
    (Side(BF16), Side("fp8_e5m2")),
    (Side(FP16), Side("fp8_e5m2", GROUP)),
    (Side(BF16), Side("int8", ROW)),
    (Side(FP16), Side("int8", GROUP, "column")),
    (Side(BF16), Side("mxfp8", layout="swizzled")),
    (Side(FP16), Side("mxfp8", layout="column")),
    *W4A8,
]
# These are first brought into the form of one of those.
CONVERTED_PAIRS = [
    (Side("nvfp4", layout="swizzled"), Side("nvfp4", layout="swizzled")),
    (Side("mxfp4"), Side("mxfp4")),
    (Side("fp8_e5m2", ROW), Side("mxfp4", packed=True)),
    (Side("fp8", ROW), INT4._replace(block=(1, 32))),
    (Side("mxfp8", layout="swizzled"), Side("mxfp4", layout="swizzled")),
    (Side("mxfp8"), Side("mxfp8")),
    (Side("fp8", GROUP), Side("fp6", BLOCK)),
    (Side(BF16), Side("fp6", BLOCK)),
    (Side("int8", ROW), INT4),
    (Side("fp8", GROUP), INT4_PAIRED),
    (Side("fp8", GROUP), Side("int8", ROW)),
    (Side("fp8", BLOCK), Side(FP16)),
    (Side("fp8", (1, 64)), Side("fp8", (16, 16))),
    (Side(BF16), Side("int4", GROUP)),
    (Side(BF16), Side("int4", GROUP, zeros=True)),
    (Side(BF16), Side("int4", packed=True)),
    (Side(BF16), INT4._replace(block=(4, 96))),
    (Side(BF16), INT4._replace(block=(1, 16))),
]


# Between them these reach every variant of the streamed kernels.
STREAMED_PAIRS = [
    (Side(dtype), w)
    for dtype in (BF16, FP16)
    for w in (
        Side(dtype),
        Side("fp8", ROW if dtype == BF16 else BLOCK),
        Side("int8", GROUP, "column") if dtype == BF16 else Side("int8"),
        INT4,
        INT4._replace(block=(1, 32 if dtype == BF16 else 64)),
        INT4_PAIRED,
        Side("mxfp4", packed=True),
        Side("nvfp4", packed=True),
    )
]


def own_dtype(*sides):
    return next((side.format for side in sides if not isinstance(side.format, str)), BF16)


def force_w4a8(patch_steps):
    """The portable tier is tested as built for 8.0, where only this reaches the W4A8 kernels that 8.9 and later use."""
    patch_steps(forms, "has_fp8_products", lambda *_: True)


def every_grouped_tiling(patch_steps):
    """Forces each in turn, with so few blocks that they take many tiles. Every other one gets fewer features."""
    turn, count = 0, 1

    def forced(shape, needs, variant, gpu):
        nonlocal count
        options = [
            tiling.GroupedTiling(tile, tile.features // 2 - 24 * (place % 2 and tile.swap_ab), paired, 6)
            for place, tile in enumerate(tiles_of(GROUPED_LINEAR, variant, gpu))
            for paired in (False, True)[: 1 + (tile.features == 256 and gpu.tier.multicast)]
            if (tile.swap_ab or needs.may_skip_swap) and not (needs.accumulates and tile.tokens == 8)
        ]
        count = max(count, len(options))
        return options[turn % len(options)]

    while turn < count:
        patch_steps(tiling, "choose_tiling", forced)
        yield
        turn += 1
