"""How neve describes its own kernels."""

from collections.abc import Callable, Iterable
from pathlib import Path

from neve.build.arch import FIRST_WITH_FP8, Target
from neve.build.errors import UnsupportedError
from neve.build.kernel import Kernel, Variant
from neve.build.recipe import Recipe
from neve.build.tiers import TURING_TIER

HALF = ("bfloat16", "float16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
SERVED_FLOATS = (*HALF, "float32")
HOPPER = "9.0a"
"""For a kernel whose calls other kernels serve on other GPUs."""
_FP8_WEIGHTS = ("mxfp8", "nvfp4")
_FP8_FLAGS = ("quantized", "converts", "appends")


class OwnKernel(Kernel):
    """It is named, like its export, after its file. It holds no undefined symbol, and logs its registers."""

    def __init__(
        self, source: Path, variants: Iterable[Variant], archs: str | None = None, *, takes_fp8: bool = False,
        unfit_for_turing: Callable[[Variant], str | None] = lambda variant: None,
    ) -> None:  # fmt: skip
        """`takes_fp8` is for a kernel that may meet FP8 in any variant. `unfit_for_turing` says why a variant is."""
        super().__init__(
            source.stem, source, variants=variants, archs=archs, flags="-Xptxas=-v", link_flags="-Wl,-z,defs"
        )
        self._takes_fp8, self._unfit_for_turing = takes_fp8, unfit_for_turing

    def recipe(self, variant: Variant, target: Target) -> Recipe:
        if target.tier == TURING_TIER and (reason := self._unfit_for_turing(variant)):
            raise UnsupportedError(f"{self.label(variant)} is not served on Turing (7.5): {reason}")
        return super().recipe(variant, target)

    def gains_over(self, variant: Variant, older: Target, target: Target) -> bool:
        """Whether a module for `target` beats that for `older`. In a family, only FP8 changes the code."""
        is_first_with_fp8 = older.arch.capability < FIRST_WITH_FP8 <= target.arch.capability
        return older.tier != target.tier or (is_first_with_fp8 and self.meets_fp8(variant))

    def meets_fp8(self, variant: Variant) -> bool:
        has_fp8_type = any(value in (*FP8, *_FP8_WEIGHTS) for value in variant.values())
        return self._takes_fp8 or has_fp8_type or any(map(variant.get, _FP8_FLAGS))


def multiplies_bfloat16(variant: Variant) -> str | None:
    """For a kernel that uses the tensor cores."""
    return "its tensor cores have no bfloat16, so use float16" if "bfloat16" in variant.values() else None
