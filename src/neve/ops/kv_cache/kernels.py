"""The caches' writes, and the formats that a cache may have."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import FP8, HALF, own_kernel

APPEND_KV = own_kernel(
    Path(__file__).parent / "append_kv.cu",
    [{"dtype": dtype, "cache_dtype": cache} for dtype in HALF for cache in (dtype, *FP8)],
)
APPEND_LATENT = own_kernel(Path(__file__).parent / "append_latent.cu", [{"dtype": dtype} for dtype in HALF])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (APPEND_KV, {"dtype": "bfloat16", "cache_dtype": "float8_e4m3fn"}),
    (APPEND_LATENT, {"dtype": "bfloat16"}),
)
