"""The sampling kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import own_kernel
from neve.ops.sampling.rules import ROW_VARIANTS

SAMPLE = own_kernel(Path(__file__).parent / "sample.cu", ROW_VARIANTS)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = ((SAMPLE, {"dtype": "bfloat16", "probs": 0}),)
