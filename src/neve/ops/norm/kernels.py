"""The norm kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import SERVED_FLOATS, own_kernel

RMS_NORM = own_kernel(
    Path(__file__).parent / "rms_norm.cu",
    [
        {"dtype": dtype, "extras": extras, "quantized": quantized}
        for dtype in SERVED_FLOATS
        for extras in (0, 1)
        for quantized in (0, 1)
    ],
)
RMS_NORM_ROPE = own_kernel(
    Path(__file__).parent / "rms_norm_rope.cu",
    [{"dtype": dtype, "quantized": quantized} for dtype in SERVED_FLOATS for quantized in (0, 1)],
)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (RMS_NORM, {"dtype": "bfloat16", "extras": 1, "quantized": 0}),
    (RMS_NORM_ROPE, {"dtype": "bfloat16", "quantized": 1}),
)
