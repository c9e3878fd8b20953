"""The GEMM kernels and their variants. Each holds all its tiles, so no shape needs a compile of its own."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import FP8, HALF, HOPPER, OwnKernel, multiplies_bfloat16

_HERE = Path(__file__).parent
_NATIVE = [*((x, w) for x in FP8 for w in FP8), ("int8", "int8")]
# Weights that are dequantised in registers (W8A16 and W4A16), each with the columns under one word of its scales.
_WIDENED = [
    *((w, 128) for w in (*FP8, "int8", "mxfp8", "mxfp4", "int4")),
    *((w, 64) for w in ("nvfp4", "symmetric_int4")),
    ("int4", 32),
]


def _variant(x: str, w: str, span: int) -> Variant:
    return {"x_type": x, "w_type": w, "scale_span": span}


_VARIANTS = [
    *(_variant(x, x, 0) for x in HALF),
    *(_variant(x, w, span) for x, w in _NATIVE for span in (0, 128)),
    *(_variant(x, w, span) for x in HALF for w, span in _WIDENED),
    *(_variant("float8_e4m3fn", w, 128) for w in ("mxfp4", "int4")),
]
LINEAR = OwnKernel(_HERE / "dense/linear.cu", _VARIANTS, unfit_for_turing=multiplies_bfloat16)
GROUPED_LINEAR = OwnKernel(_HERE / "grouped/grouped_linear.cu", _VARIANTS, unfit_for_turing=multiplies_bfloat16)

_STREAMED_WEIGHTS = [(w, span) for w, span in _WIDENED if w not in ("float8_e5m2", "mxfp8")]
_STREAMED_VARIANTS = [
    _variant(x, w, span)
    for x in HALF
    for w, span in ((x, 0), *_STREAMED_WEIGHTS)
    if (x, w) != ("float16", "symmetric_int4")  # It needs more registers than these kernels may have.
]
STREAMED_LINEAR = OwnKernel(_HERE / "streamed/streamed_linear.cu", _STREAMED_VARIANTS, HOPPER)
STREAMED_QKV = OwnKernel(_HERE / "streamed/streamed_qkv.cu", _STREAMED_VARIANTS, HOPPER)
STREAMED_EXPERTS = OwnKernel(_HERE / "streamed/streamed_experts.cu", _STREAMED_VARIANTS, HOPPER)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (LINEAR, _variant("float8_e4m3fn", "float8_e4m3fn", 128)),
    (GROUPED_LINEAR, _variant("bfloat16", "int4", 128)),
    (STREAMED_LINEAR, _variant("bfloat16", "bfloat16", 0)),
    (STREAMED_QKV, _variant("bfloat16", "bfloat16", 0)),
    (STREAMED_EXPERTS, _variant("bfloat16", "bfloat16", 0)),
)
