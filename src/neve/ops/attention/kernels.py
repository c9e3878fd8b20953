"""The attention kernels and their variants. Nix builds them from this file, the CUDA sources and neve.build alone."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import own_kernel

HALF = ("bfloat16", "float16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
HEAD_DIMS = (64, 128, 192, 256)
MERGE_DTYPES = (*HALF, "float32")

_HERE = Path(__file__).parent
_CACHE_FORMATS: list[Variant] = [{"dtype": dtype, "cache_dtype": cache} for dtype in HALF for cache in (dtype, *FP8)]

PAGED_ATTENTION = own_kernel(
    _HERE / "paged_attention.cu", [{**formats, "head_dim": width} for formats in _CACHE_FORMATS for width in HEAD_DIMS]
)
APPEND_KV = own_kernel(_HERE / "append_kv.cu", _CACHE_FORMATS)
MERGE_ATTENTION = own_kernel(_HERE / "merge_attention.cu", [{"dtype": dtype} for dtype in MERGE_DTYPES])

KERNELS = (PAGED_ATTENTION, APPEND_KV, MERGE_ATTENTION)
SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (PAGED_ATTENTION, {"dtype": "bfloat16", "cache_dtype": "bfloat16", "head_dim": 128}),
    (PAGED_ATTENTION, {"dtype": "bfloat16", "cache_dtype": "float8_e4m3fn", "head_dim": 256}),
    (PAGED_ATTENTION, {"dtype": "float16", "cache_dtype": "float8_e5m2", "head_dim": 64}),
    (APPEND_KV, {"dtype": "bfloat16", "cache_dtype": "float8_e4m3fn"}),
    (MERGE_ATTENTION, {"dtype": "float16"}),
)
