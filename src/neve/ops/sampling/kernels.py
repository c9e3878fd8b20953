"""The sampling kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import SERVED_FLOATS, OwnKernel

_HERE = Path(__file__).parent
_OF_LOGITS: list[Variant] = [{"dtype": dtype, "probs": 0} for dtype in SERVED_FLOATS]

SAMPLE = OwnKernel(_HERE / "sample.cu", [*_OF_LOGITS, {"dtype": "float32", "probs": 1}])
TOP_LOGPROBS = OwnKernel(_HERE / "top_logprobs.cu", _OF_LOGITS)
PENALIZE = OwnKernel(_HERE / "penalize.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (SAMPLE, _OF_LOGITS[0]),
    (TOP_LOGPROBS, _OF_LOGITS[0]),
    (PENALIZE, {"dtype": "bfloat16"}),
)
