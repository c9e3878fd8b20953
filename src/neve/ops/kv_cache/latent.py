"""What makes the caches of latent attention sound. Needs no framework."""

from neve.build.errors import UnsupportedError
from neve.build.own import FP8, HALF
from neve.ops.kv_cache.checks import check_served_head_dim, check_served_pages
from neve.runtime.arrays import Array
from neve.runtime.checks import check_axes, check_dtype, check_float, check_served_dtype, check_shape

SCALED_RUN = 128
"""In a packed cache so many codes share a scale."""
_PACKED_WIDTH = 512


def check_latent_caches(
    cache: Array, rope_cache: Array | None, latent: Array, rope: Array | None, on_gpu: bool
) -> None:
    """`latent` and `rope` are the queries that read the caches, or the rows that go into them."""
    check_dtype(cache, [latent.dtype, *FP8, "uint8"])
    check_axes(cache, "pages", "page size", "width")
    width, rope_width = latent.shape[-1], 0 if rope is None else rope.shape[-1]
    if cache.shape[1] == 0 or width == 0:
        raise ValueError(f"the page size of latent_cache and the width of {latent.name} must not be 0")
    if cache.dtype == "uint8":
        _check_packed(cache, rope_cache, latent, rope_width, on_gpu)
    else:
        check_shape(latent, [*latent.shape[:-1], cache.shape[2]], "latent_cache's width")
        if rope_cache is not None:
            check_dtype(rope_cache, [cache.dtype])
            check_shape(rope_cache, [*cache.shape[:2], rope_width], "latent_cache's pages, and the RoPE part's width")
        elif rope is not None and rope_width > 0:
            raise ValueError(f"{rope.name} needs a rope_cache, as latent_cache is not a packed uint8 one")
    if on_gpu:
        check_served_dtype(latent, HALF)
        check_served_pages(cache)
        for rows in (latent, rope) if rope_width else (latent,):
            assert rows is not None
            check_served_head_dim(rows)


def check_latent_scale(scale: Array | None, on_gpu: bool) -> None:
    if scale is not None:
        check_float(scale, on_gpu)
        if scale.shape != (1,):
            check_shape(scale, [], "a scalar")


def check_packed_needs_no_scale(cache: Array, scale: Array | None, constant: float | None) -> None:
    if cache.dtype == "uint8" and (scale is not None or constant is not None):
        raise ValueError("latent_scale cannot be given with a packed latent_cache, which holds its own scales")


def _check_packed(cache: Array, rope_cache: Array | None, latent: Array, rope_width: int, on_gpu: bool) -> None:
    width = latent.shape[-1]
    if rope_cache is not None:
        raise ValueError("a uint8 latent_cache is packed, and holds the RoPE part too: rope_cache must be None")
    if width % SCALED_RUN:
        raise ValueError(f"{latent.name} is {width} wide; for a packed cache it must be a multiple of {SCALED_RUN}")
    row_bytes = width + width // SCALED_RUN * 4 + rope_width * latent.itemsize
    check_shape(cache, [*cache.shape[:2], row_bytes], f"codes, a float32 scale for {SCALED_RUN}, and the RoPE part")
    if on_gpu and width != _PACKED_WIDTH:
        raise UnsupportedError(f"{latent.name} is {width} wide; for a packed cache on a GPU it must be {_PACKED_WIDTH}")
    if on_gpu and not cache.rows_start_on(16):
        raise UnsupportedError("on a GPU every row of a packed latent_cache must start on a multiple of 16 bytes")
