"""The row operators' kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, SERVED_FLOATS, OwnKernel

_HERE = Path(__file__).parent
_WITH_OUTPUT_STAGE: list[Variant] = [{"dtype": dtype, "quantized": flag} for dtype in SERVED_FLOATS for flag in (0, 1)]

RMS_NORM = OwnKernel(
    _HERE / "rms_norm.cu",
    [
        {"dtype": dtype, "extras": extras, "quantized": quantized}
        for dtype in SERVED_FLOATS
        for extras in (0, 1)
        for quantized in (0, 1)
    ],
)
LAYER_NORM = OwnKernel(_HERE / "layer_norm.cu", _WITH_OUTPUT_STAGE)
RMS_NORM_ROPE = OwnKernel(_HERE / "rms_norm_rope.cu", _WITH_OUTPUT_STAGE)
ACTIVATION = OwnKernel(_HERE / "activation.cu", _WITH_OUTPUT_STAGE)
ROPE = OwnKernel(
    _HERE / "rope.cu",
    [{"dtype": dtype, "appends": appends} for appends, dtypes in ((0, SERVED_FLOATS), (1, HALF)) for dtype in dtypes],
)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (RMS_NORM, {"dtype": "bfloat16", "extras": 1, "quantized": 0}),
    (LAYER_NORM, {"dtype": "bfloat16", "quantized": 1}),
    (RMS_NORM_ROPE, {"dtype": "bfloat16", "quantized": 1}),
    (ACTIVATION, {"dtype": "bfloat16", "quantized": 0}),
    (ROPE, {"dtype": "bfloat16", "appends": 1}),
)
