"""How neve describes its own kernels."""

from collections.abc import Iterable
from pathlib import Path

from neve.build.kernel import Kernel, Variant

HALF = ("bfloat16", "float16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
SERVED_FLOATS = (*HALF, "float32")
HOPPER = "9.0a"
"""For a kernel whose calls other kernels serve on other GPUs."""


def own_kernel(source: Path, variants: Iterable[Variant], archs: str | None = None) -> Kernel:
    """A kernel that is named, like its export, after its file. It holds no undefined symbol, and logs its registers."""
    return Kernel(source.stem, source, variants=variants, archs=archs, flags="-Xptxas=-v", link_flags="-Wl,-z,defs")
