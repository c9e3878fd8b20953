"""The activation kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import SERVED_FLOATS, own_kernel

ACTIVATION = own_kernel(
    Path(__file__).parent / "activation.cu",
    [{"dtype": dtype, "quantized": quantized} for dtype in SERVED_FLOATS for quantized in (0, 1)],
)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = ((ACTIVATION, {"dtype": "bfloat16", "quantized": 0}),)
