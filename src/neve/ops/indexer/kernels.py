"""The indexer's kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, SERVED_FLOATS, own_kernel

INDEX_DTYPES, INDEX_DIMS, MOST_INDEX_HEADS = (*HALF, "float8_e4m3fn"), (128, 256), 64

_HERE = Path(__file__).parent

INDEX_SCORES = own_kernel(
    _HERE / "index_scores.cu", [{"dtype": dtype, "head_dim": width} for dtype in INDEX_DTYPES for width in INDEX_DIMS]
)
TOP_K_INDICES = own_kernel(_HERE / "top_k_indices.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (INDEX_SCORES, {"dtype": "float8_e4m3fn", "head_dim": 128}),
    (TOP_K_INDICES, {"dtype": "float32"}),
)
