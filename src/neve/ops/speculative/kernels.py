"""The kernels of speculative decoding, and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import SERVED_FLOATS, OwnKernel

_VARIANTS: list[Variant] = [{"dtype": dtype, "probs": 0} for dtype in SERVED_FLOATS]
_VARIANTS += [{"dtype": "float32", "probs": 1}]
_HERE = Path(__file__).parent

VERIFY_DRAFT = OwnKernel(_HERE / "verify_draft.cu", _VARIANTS)
BUILD_DRAFT_TREE = OwnKernel(_HERE / "build_draft_tree.cu", [{}])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (VERIFY_DRAFT, {"dtype": "float32", "probs": 1}),
    (BUILD_DRAFT_TREE, {}),
)
