"""The caches' writes, and the formats that a cache may have."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import FP8, HALF, OwnKernel

APPEND_KV = OwnKernel(
    Path(__file__).parent / "append_kv.cu",
    [{"dtype": dtype, "cache_dtype": cache} for dtype in HALF for cache in (dtype, *FP8)],
)
APPEND_LATENT = OwnKernel(
    Path(__file__).parent / "append_latent.cu", [{"dtype": dtype} for dtype in HALF], takes_fp8=True
)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (APPEND_KV, {"dtype": "bfloat16", "cache_dtype": "float8_e4m3fn"}),
    (APPEND_LATENT, {"dtype": "bfloat16"}),
)
