"""The matrix products' cases. Needs no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from neve.ops.quant.formats import CODES, FORMATS, Block


class Side(NamedTuple):
    format: str | None = None
    """None is bfloat16."""
    block: Block | None = None

    @property
    def element_bytes(self) -> float:
        if self.format is None:
            return 2
        layout = FORMATS[self.format]
        if self.format == "int4" and self.block:
            return 0.5 + 2 / self.block[1]
        return CODES[layout.code].bits / 8 + (1 / layout.block[1] if layout.block else 0)


@dataclass(frozen=True)
class GemmCase:
    name: str
    tokens: int
    weights: tuple[tuple[int, int], ...]
    """N and K of each product; a call makes them all."""
    x: Side
    w: Side
    input_sets: int | None = None
    after_plain_kernel: bool = False
    beside_wider: bool = False
    """Whether its only peers are neve itself, with weights of wider formats."""

    @property
    def flops(self) -> int:
        return sum(2 * self.tokens * n * k for n, k in self.weights)

    @property
    def bytes(self) -> int:
        """One read of both sides, and one write of the result."""
        m, x, w = self.tokens, self.x.element_bytes, self.w.element_bytes
        return round(sum(k * (m * x + n * w) + 2 * m * n for n, k in self.weights))


_ROWS, _GROUPS = (1, -1), (1, 128)
_KINDS = {
    "tensor scales": (Side("fp8"), Side("fp8")),
    "row scales": (Side("fp8", _ROWS), Side("fp8", _ROWS)),
    "block scales": (Side("fp8", _GROUPS), Side("fp8", (128, 128))),
    "INT8": (Side("int8", _ROWS), Side("int8", _ROWS)),
    "bfloat16": (Side(), Side()),
    "INT4": (Side(), Side("int4", _GROUPS)),
    "FP8 weights": (Side(), Side("fp8", (128, 128))),
    "MXFP4 weights": (Side(), Side("mxfp4")),
    "NVFP4 weights": (Side(), Side("nvfp4")),
    "NVFP4 by NVFP4": (Side("nvfp4"), Side("nvfp4")),
    "FP8 by MXFP4": (Side("fp8", _ROWS), Side("mxfp4")),
}
_SMALL = ((1, 4096, 4096), (16, 6144, 4096), (16, 28672, 4096))
_LARGE = ((128, 7168, 16384), (4096, 7168, 16384), (4096, 4096, 4096), (8192, 8192, 8192))
# A layer's four products: QKV, output, gate and up, down.
_LAYERS = {
    "Llama-3-8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "Gemma-2-9B": ((8192, 3584), (3584, 4096), (28672, 3584), (3584, 14336)),
}


def _cases(
    kinds: tuple[str, ...], shapes: tuple[tuple[int, int, int], ...], plain: bool = False, named: bool = False
) -> tuple[GemmCase, ...]:
    return tuple(
        GemmCase(f"{m} x {n} x {k}" + f", {kind}" * (named or len(kinds) > 1), m, ((n, k),), *_KINDS[kind], None, plain)
        for kind in kinds
        for m, n, k in shapes
    )


def _sweep(kind: str, counts: tuple[int, ...], beside_wider: bool = False) -> tuple[GemmCase, ...]:
    return tuple(
        GemmCase(f"{model}, {tokens}", tokens, weights, *_KINDS[kind], beside_wider=beside_wider)
        for model, weights in _LAYERS.items()
        for tokens in counts
    )


def _grid(counts: tuple[int, ...], weights: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int, int], ...]:
    return tuple((tokens, n, k) for n, k in weights for tokens in counts)


SWEPT_TOKENS = (1, 4, 16, 24, 48, 80, 127, 256, 512, 1024, 2048, 8192)
_LAYER_TOKENS = (1, 24, 64, 160, 512, 1024, 2048, 8192)
# Qwen3-32B's QKV and down projections, and DeepSeek-V3's down projection of a shared expert.
_IN_8_BITS = _grid((1, 32, 256, 3000), ((10240, 5120), (5120, 25600), (7168, 2048)))
_IN_4_BITS = _grid((1, 16, 48, 128, 512), ((10240, 5120), (51200, 5120), (5120, 25600), (3584, 3584)))

LARGEST = _cases(("row scales", "block scales", "INT8"), ((3000, 5120, 25600),)) + _cases(
    ("INT4",), ((512, 51200, 5120),), named=True
)

SUITES = {
    "gemm-fp8": _cases(("row scales",), _IN_8_BITS[:8], named=True) + _cases(("block scales",), _IN_8_BITS, named=True),
    "gemm-int8": _cases(("INT8",), _IN_8_BITS[:8]),
    "gemm-w4": _cases(("INT4",), _IN_4_BITS),
    "gemm-fp8-shapes": _cases(("tensor scales",), _SMALL + _LARGE),
    "gemm-bf16": _cases(("bfloat16",), _SMALL),
    "gemm-formats": _cases(tuple(_KINDS)[5:], ((16, 28672, 4096), (4096, 4096, 4096))),
    "gemm-after-plain-kernel": _cases(("tensor scales", "INT4", "bfloat16"), _SMALL[:2], plain=True),
    "gemm-layers-fp8": _sweep("row scales", _LAYER_TOKENS),
    "gemm-layers-w4": _sweep("INT4", _LAYER_TOKENS),
    "gemm-sweep": _sweep("INT4", SWEPT_TOKENS, beside_wider=True),
}
