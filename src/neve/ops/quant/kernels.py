"""The quantisers and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import SERVED_FLOATS, OwnKernel

_HERE = Path(__file__).parent

QUANTIZE = OwnKernel(_HERE / "quantize.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS], takes_fp8=True)
DEQUANTIZE = OwnKernel(_HERE / "dequantize.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS], takes_fp8=True)
UNPACK_FP4 = OwnKernel(_HERE / "unpack_fp4.cu", [{}])
REPACK_FP6 = OwnKernel(_HERE / "repack_fp6.cu", [{}])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (QUANTIZE, {"dtype": "bfloat16"}),
    (DEQUANTIZE, {"dtype": "float32"}),
    (UNPACK_FP4, {}),
    (REPACK_FP6, {}),
)
