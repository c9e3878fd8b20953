"""The quantisers and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, SERVED_FLOATS, own_kernel

_HERE = Path(__file__).parent

QUANTIZE = own_kernel(_HERE / "quantize.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])
DEQUANTIZE = own_kernel(_HERE / "dequantize.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])
AWQ_DEQUANTIZE = own_kernel(_HERE / "awq_dequantize.cu", [{"dtype": dtype} for dtype in HALF])
REPACK_FP6 = own_kernel(_HERE / "repack_fp6.cu", [{}])
PACKBITS = own_kernel(_HERE / "packbits.cu", [{}])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (QUANTIZE, {"dtype": "bfloat16"}),
    (DEQUANTIZE, {"dtype": "float32"}),
    (AWQ_DEQUANTIZE, {"dtype": "float16"}),
    (REPACK_FP6, {}),
    (PACKBITS, {}),
)
