"""`flashinfer.gemm`. Backends, tiles and `pdl` choose among FlashInfer's kernels, and are not used."""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.batches import in_float8, offsets_of, owners
from neve.compat.operands import GROUP, TILE, scaled, swizzled, weight_of
from neve.compat.refusals import refuse
from neve.ops.quant.formats import SWIZZLE_TILE
from neve.ops.quant.reference import unswizzle
from neve.runtime.arrays import ceil_div, round_up
from neve.runtime.checks import as_choice

_BF16 = torch.bfloat16
_TILE_ROWS, _TILE_COLUMNS = SWIZZLE_TILE


def mm_bf16(
    a: Tensor, b: Tensor, bias: Tensor | None = None, pdl: bool = False, out: Tensor | None = None,
    out_dtype: torch.dtype = _BF16, backend: str = "auto", *, batch_invariant: bool = False, tactic: Any = None,
) -> Tensor:  # fmt: skip
    return neve.linear(a, weight_of(b), bias=bias, batch_invariant=batch_invariant, **_result(out, out_dtype))


def bmm_bf16(
    A: Tensor, B: Tensor, out: Tensor | None = None, out_dtype: torch.dtype = _BF16, backend: str = "auto"
) -> Tensor:
    return neve.linear(A, weight_of(B), **_result(out, out_dtype))


def tgv_gemm_sm100(
    a: Tensor,
    b: Tensor,
    bias: Tensor,
    pdl: bool = False,
    out: Tensor | None = None,
    a_descale: Tensor | None = None,
    b_descale: Tensor | None = None,
) -> Tensor:
    refuse(a_descale=a_descale, b_descale=b_descale)
    return neve.linear(a, weight_of(b), bias=bias, out=out)


def bmm_fp8(
    A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, dtype: torch.dtype, out: Tensor | None = None,
    backend: str = "auto", *, batch_invariant: bool = False, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    x, w = scaled("A", A, A_scale), scaled("B", weight_of(B), B_scale)
    return neve.linear(x, w, bias=bias, batch_invariant=batch_invariant, **_result(out, dtype))


def prepare_low_latency_gemm_weights(w: Tensor, permutation_indices_cache: Any) -> Tensor:
    """The same bytes, in the shape that callers expect."""
    if w.dim() != 2 or w.shape[1] % 128 != 0:
        raise ValueError(f"w must be [N, K] with K a multiple of 128, not {list(w.shape)}")
    return w.reshape(w.shape[1] // 128, w.shape[0], 128)


def mm_fp8(
    a: Tensor, b: Tensor, alpha: Tensor | None = None, out_dtype: torch.dtype = _BF16, out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:  # fmt: skip
    if b.dim() != 3:
        raise ValueError(f"b must come from prepare_low_latency_gemm_weights, but its shape is {list(b.shape)}")
    w = b.reshape(b.shape[1], b.shape[0] * b.shape[2])
    return neve.linear(scaled("a", a, None), scaled("b", w, alpha), **_result(out, out_dtype))


def mm_fp4(
    a: Tensor, b: Tensor, a_descale: Tensor, b_descale: Tensor, alpha: Tensor | None = None,
    out_dtype: torch.dtype = _BF16, out: Tensor | None = None, block_size: int = 16, use_8x4_sf_layout: bool = False,
    backend: str = "auto", use_nvfp4: bool = True, enable_pdl: bool = True, *, batch_invariant: bool = False,
) -> Tensor:  # fmt: skip
    # That backend's weights come shuffled.
    refuse(use_8x4_sf_layout=use_8x4_sf_layout, **{"backend='trtllm'": backend == "trtllm"})
    if block_size != (16 if use_nvfp4 else 32):
        raise ValueError(f"block_size must be 16 with use_nvfp4 and 32 without, not {block_size}")
    format = "nvfp4" if use_nvfp4 else "mxfp4"
    w = swizzled("b_descale", weight_of(b), b_descale.T if b_descale.dim() == 2 else b_descale, format, alpha)
    x = swizzled("a_descale", a, a_descale, format)
    return neve.linear(x, w, batch_invariant=batch_invariant, **_result(out, out_dtype))


def gemm_fp8_nt_groupwise(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, scale_major_mode: str | None = None, mma_sm: int = 1,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128), out: Tensor | None = None,
    out_dtype: torch.dtype | None = None, backend: str = "cutlass", *, batch_invariant: bool = False,
) -> Tensor:  # fmt: skip
    # That backend's scales have an order of their own.
    refuse(**{"backend='trtllm'": backend == "trtllm"})
    x, w = _in_groups(a, b, a_scale, b_scale, scale_major_mode or "MN", scale_granularity_mnk)
    return neve.linear(x, w, batch_invariant=batch_invariant, **_result(out, out_dtype))


def gemm_fp8_nt_blockscaled(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, scale_major_mode: str = "MN", mma_sm: int = 1,
    out: Tensor | None = None, out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    return gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, scale_major_mode, mma_sm, (128, 128, 128), out, out_dtype)


def fp8_blockscale_gemm_sm90(
    input: Tensor, weight: Tensor, input_scale: Tensor | None = None, weight_scale: Tensor | None = None,
    out: Tensor | None = None, out_dtype: torch.dtype | None = None, *, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """A side in 16 bits is quantised first. A weight's scales are for its rows or for blocks of 128 of them."""
    for name, codes, scale in (("input", input, input_scale), ("weight", weight, weight_scale)):
        if in_float8(codes) != (scale is not None):
            raise ValueError(f"{name}_scale goes with an FP8 {name} and no other, and this one is {codes.dtype}")
    if input_scale is None:
        x = neve.quantize(input, "fp8", block=GROUP, scale_layout="column")
    else:
        # They come as `[groups, tokens]`, perhaps padded, or as `[tokens, groups]`. If square, tokens are contiguous.
        tokens, groups = len(input), input.shape[1] // GROUP[1]
        by_token = input_scale.shape == (tokens, groups) and (tokens != groups or input_scale.stride(0) == 1)
        x = scaled("input", input, input_scale if by_token else input_scale[:, :tokens].T, GROUP)
    if weight_scale is None:
        w = neve.quantize(weight, "fp8", block=TILE)
    else:
        w = scaled("weight", weight, weight_scale, GROUP if len(weight_scale) == len(weight) else TILE)
    return neve.linear(x, w, **_result(out, out_dtype))


def group_gemm_fp8_nt_groupwise(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, m_indptr: Tensor,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128), scale_major_mode: str = "MN", mma_sm: int = 1,
    out: Tensor | None = None, out_dtype: torch.dtype | None = None, backend: str = "auto",
    segment_alignment: int = 1,
) -> Tensor:  # fmt: skip
    x, w = _in_groups(a, b, a_scale, b_scale, scale_major_mode, scale_granularity_mnk)
    return neve.grouped_linear(x, w, m_indptr, **_result(out, out_dtype))


def group_gemm_mxfp4_nt_groupwise(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, m_indptr: Tensor, mma_sm: int = 1, tile_m: int = 128,
    tile_n: int = 128, tile_k: int = 128, swap_ab: bool = True, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    # Each group's scales start a tile of their own, so they are gathered into the order of a's rows.
    blocks = ceil_div(a.shape[1], 32)
    tiles = a_scale.reshape(-1).view(torch.uint8).view(-1, round_up(blocks, _TILE_COLUMNS))
    groups, places = owners(m_indptr, len(a))
    rows = (m_indptr[groups] + (_TILE_ROWS - 1) * groups) // _TILE_ROWS * _TILE_ROWS + places
    scales = unswizzle(tiles, len(tiles), blocks)[rows.clamp(0, len(tiles) - 1)]
    if a.dtype == torch.float8_e5m2:
        x = scaled("a", a, scales.view(torch.float8_e8m0fnu).float(), (1, 32))
    else:
        x = neve.Quantized(a, scales, format="mxfp8")
    return neve.grouped_linear(x, swizzled("b_scale", b, b_scale, "mxfp4"), m_indptr, **_result(out, out_dtype))


group_gemm_mxfp8_mxfp4_nt_groupwise = group_gemm_mxfp4_nt_groupwise


class SegmentGEMMWrapper:
    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self.backend = backend

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Neither is used."""

    def run(
        self, x: Tensor, weights: Tensor, batch_size: int, weight_column_major: bool, out: Tensor | None = None,
        seg_lens: Tensor | None = None, seg_indptr: Tensor | None = None, weight_indices: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if seg_indptr is None:
            if seg_lens is None:
                raise ValueError("one of seg_lens and seg_indptr must be given")
            seg_indptr = offsets_of(seg_lens)
        if len(seg_indptr) != batch_size + 1:
            raise ValueError(f"batch_size is {batch_size}, but there are {len(seg_indptr) - 1} segments")
        w = weights if weight_column_major else weight_of(weights)
        if weight_indices is None:
            w = w[:batch_size]
        left, right = (scaled("x", side, None) if in_float8(side) else side for side in (x, w))
        ids = None if weight_indices is None else weight_indices.to(x.device)
        return neve.grouped_linear(left, right, seg_indptr.to(x.device), weight_ids=ids, out=out)

    forward = run


def _result(out: Tensor | None, dtype: torch.dtype | None) -> dict[str, Any]:
    """A buffer's dtype counts for more than the argument, which has a default."""
    return {"out_dtype": dtype} if out is None else {"out": out}


def _in_groups(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, major: str, granularity: tuple[int, int, int]
) -> tuple[neve.Quantized, neve.Quantized]:
    if as_choice("scale_major_mode", major, ("MN", "K")) == "MN":
        a_scale, b_scale = a_scale.mT, b_scale.mT
    tall_a, tall_b, deep = granularity
    return scaled("a", a, a_scale, (tall_a, deep)), scaled("b", b, b_scale, (tall_b, deep))
