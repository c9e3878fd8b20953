"""The indexer's kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, SERVED_FLOATS, OwnKernel, multiplies_bfloat16

INDEX_DTYPES, INDEX_DIMS, MOST_INDEX_HEADS = (*HALF, "float8_e4m3fn"), (128, 256), 64

_HERE = Path(__file__).parent


def _unfit_for_turing(variant: Variant) -> str | None:
    is_wide = variant == {"dtype": "float16", "head_dim": INDEX_DIMS[-1]}
    return (
        "its shared memory is too small for heads over 128 wide in 16 bits" if is_wide else multiplies_bfloat16(variant)
    )


INDEX_SCORES = OwnKernel(
    _HERE / "index_scores.cu",
    [{"dtype": dtype, "head_dim": width} for dtype in INDEX_DTYPES for width in INDEX_DIMS],
    unfit_for_turing=_unfit_for_turing,
)
TOP_K_INDICES = OwnKernel(_HERE / "top_k_indices.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (INDEX_SCORES, {"dtype": "float8_e4m3fn", "head_dim": 128}),
    (TOP_K_INDICES, {"dtype": "float32"}),
)
