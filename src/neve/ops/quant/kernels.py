"""The quantisers and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import SERVED_FLOATS, own_kernel

_HERE = Path(__file__).parent

QUANTIZE = own_kernel(_HERE / "quantize.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])
DEQUANTIZE = own_kernel(_HERE / "dequantize.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])
REPACK_FP6 = own_kernel(_HERE / "repack_fp6.cu", [{}])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (QUANTIZE, {"dtype": "bfloat16"}),
    (DEQUANTIZE, {"dtype": "float32"}),
    (REPACK_FP6, {}),
)
