"""The sampling kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import SERVED_FLOATS, own_kernel

_VARIANTS: list[Variant] = [{"dtype": dtype, "probs": 0} for dtype in SERVED_FLOATS]
_VARIANTS += [{"dtype": "float32", "probs": 1}]

SAMPLE = own_kernel(Path(__file__).parent / "sample.cu", _VARIANTS)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = ((SAMPLE, {"dtype": "bfloat16", "probs": 0}),)
