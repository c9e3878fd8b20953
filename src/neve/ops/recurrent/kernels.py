"""The recurrent layers' kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import SERVED_FLOATS, own_kernel

LIGHTNING_ATTENTION = own_kernel(
    Path(__file__).parent / "lightning_attention.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS]
)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = ((LIGHTNING_ATTENTION, {"dtype": "bfloat16"}),)
