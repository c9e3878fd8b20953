"""The extras' kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, SERVED_FLOATS, own_kernel

_HERE = Path(__file__).parent

AWQ_DEQUANTIZE = own_kernel(_HERE / "awq_dequantize.cu", [{"dtype": dtype} for dtype in HALF])
GATED_SUM = own_kernel(_HERE / "gated_sum.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])
PACKBITS = own_kernel(_HERE / "packbits.cu", [{}])
EAGLE_TREE = own_kernel(_HERE / "eagle_tree.cu", [{}])
EAGLE_VERIFY = own_kernel(_HERE / "eagle_verify.cu", [{}])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (AWQ_DEQUANTIZE, {"dtype": "float16"}),
    (GATED_SUM, {"dtype": "bfloat16"}),
    (PACKBITS, {}),
    (EAGLE_TREE, {}),
    (EAGLE_VERIFY, {}),
)
