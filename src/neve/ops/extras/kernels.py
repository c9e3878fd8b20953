"""The extras' kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, SERVED_FLOATS, OwnKernel

_HERE = Path(__file__).parent

AWQ_DEQUANTIZE = OwnKernel(_HERE / "awq_dequantize.cu", [{"dtype": dtype} for dtype in HALF])
GATED_SUM = OwnKernel(_HERE / "gated_sum.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])
PACKBITS = OwnKernel(_HERE / "packbits.cu", [{}])
EAGLE_TREE = OwnKernel(_HERE / "eagle_tree.cu", [{}])
EAGLE_VERIFY = OwnKernel(_HERE / "eagle_verify.cu", [{}])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (AWQ_DEQUANTIZE, {"dtype": "float16"}),
    (GATED_SUM, {"dtype": "bfloat16"}),
    (PACKBITS, {}),
    (EAGLE_TREE, {}),
    (EAGLE_VERIFY, {}),
)
