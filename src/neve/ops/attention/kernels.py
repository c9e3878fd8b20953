"""The attention kernels and their variants. Nix builds them from this file, the CUDA sources and neve.build alone."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import FP8, HALF, HOPPER, SERVED_FLOATS, OwnKernel, multiplies_bfloat16

DECODE_DIMS = (64, 128, 192, 256)
WIDEST_HEAD, WIDEST_DIFFERENTIATED_HEAD = 512, 256
LATENT_DIM, ROPE_DIM = 512, 64
# Of the keys and of the values, from the narrowest.
Dims = tuple[tuple[int, int], ...]
PREFILL_DIMS: Dims = ((64, 64), (128, 128), (192, 128), (192, 192), (256, 256), (WIDEST_HEAD, WIDEST_HEAD))
# Vision models' heads, from 72 wide, come in 16 bits.
PLAIN_PREFILL_DIMS: Dims = (PREFILL_DIMS[0], (80, 96), (96, 96), *PREFILL_DIMS[1:])
LATENT_DIMS: Dims = ((256 + ROPE_DIM, 256), (LATENT_DIM + ROPE_DIM, LATENT_DIM))
BLOCK_SPARSE_DIMS: Dims = ((64, 64), (128, 128), (256, 256))
EIGHT_BIT_DIMS: Dims = ((128, 128), (256, 256), LATENT_DIMS[-1])

_HERE = Path(__file__).parent
_CACHE_FORMATS: list[Variant] = [{"dtype": dtype, "cache_dtype": cache} for dtype in HALF for cache in (dtype, *FP8)]

PAGED_ATTENTION = OwnKernel(
    _HERE / "decode/paged_attention.cu",
    [{**formats, "head_dim": width} for formats in _CACHE_FORMATS for width in DECODE_DIMS],
    unfit_for_turing=multiplies_bfloat16,
)
PREFILL_ATTENTION = OwnKernel(
    _HERE / "prefill/prefill_attention.cu",
    [
        {"dtype": dtype, "qk_dim": qk, "v_dim": v, "converts": converts, "extras": extras}
        for dtype in HALF
        for converts, dims in enumerate((PLAIN_PREFILL_DIMS, PREFILL_DIMS))
        for extras in (0, 1)
        for qk, v in (*dims, *LATENT_DIMS * extras)
    ]
    + [
        {"dtype": dtype, "qk_dim": qk, "v_dim": v, "converts": 0, "extras": 2}
        for dtype in HALF
        for qk, v in BLOCK_SPARSE_DIMS
    ],
    unfit_for_turing=multiplies_bfloat16,
)
ATTENTION_8_BIT = OwnKernel(
    _HERE / "prefill/attention_8_bit.cu",
    [{"dtype": dtype, "qk_dim": qk, "v_dim": v} for dtype in HALF for qk, v in EIGHT_BIT_DIMS],
    HOPPER,
)
MLA_FEW_HEADS = OwnKernel(
    _HERE / "prefill/mla_few_heads.cu",
    [{"dtype": dtype, "converts": converts} for dtype in HALF for converts in (0, 1)],
    HOPPER,
)
DENSE_ATTENTION_8_BIT = OwnKernel(
    _HERE / "dense_8_bit/dense_attention_8_bit.cu", [{"dtype": dtype} for dtype in HALF], HOPPER
)
SHORT_ATTENTION = OwnKernel(
    _HERE / "short/short_attention.cu", [{"dtype": dtype} for dtype in HALF], unfit_for_turing=multiplies_bfloat16
)
ATTENTION_BACKWARD = OwnKernel(
    _HERE / "backward/attention_backward.cu",
    [
        {"dtype": dtype, "qk_dim": qk, "v_dim": v, "extras": extras}
        for dtype in HALF
        for qk, v in PREFILL_DIMS
        if qk <= WIDEST_DIFFERENTIATED_HEAD
        for extras in (0, 1)
    ],
    unfit_for_turing=multiplies_bfloat16,
)
MERGE_ATTENTION = OwnKernel(_HERE / "merge_attention.cu", [{"dtype": dtype} for dtype in SERVED_FLOATS])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (PAGED_ATTENTION, {"dtype": "bfloat16", "cache_dtype": "bfloat16", "head_dim": 128}),
    (PAGED_ATTENTION, {"dtype": "bfloat16", "cache_dtype": "float8_e4m3fn", "head_dim": 256}),
    (PAGED_ATTENTION, {"dtype": "float16", "cache_dtype": "float8_e5m2", "head_dim": 64}),
    (PREFILL_ATTENTION, {"dtype": "bfloat16", "qk_dim": 128, "v_dim": 128, "converts": 0, "extras": 0}),
    (PREFILL_ATTENTION, {"dtype": "float16", "qk_dim": 576, "v_dim": 512, "converts": 1, "extras": 1}),
    (ATTENTION_8_BIT, {"dtype": "bfloat16", "qk_dim": 128, "v_dim": 128}),
    (MLA_FEW_HEADS, {"dtype": "bfloat16", "converts": 0}),
    (DENSE_ATTENTION_8_BIT, {"dtype": "bfloat16"}),
    (SHORT_ATTENTION, {"dtype": "bfloat16"}),
    (ATTENTION_BACKWARD, {"dtype": "bfloat16", "qk_dim": 128, "v_dim": 128, "extras": 0}),
    (MERGE_ATTENTION, {"dtype": "float16"}),
)
