"""The RoPE kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, SERVED_FLOATS, own_kernel

_VARIANTS: list[Variant] = [{"dtype": dtype, "appends": 0} for dtype in SERVED_FLOATS]
_VARIANTS += [{"dtype": dtype, "appends": 1} for dtype in HALF]

ROPE = own_kernel(Path(__file__).parent / "rope.cu", _VARIANTS)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = ((ROPE, {"dtype": "bfloat16", "appends": 1}),)
