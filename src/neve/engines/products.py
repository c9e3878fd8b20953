"""Linear layers and experts, on weights as engines hold them: plain tensors, with scales of several shapes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import neve
from neve.engines.start import START

HALF = (torch.bfloat16, torch.float16)
BLOCK = (128, 128)
_ROW = (1, -1)
_FORMATS = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}


def is_served(weight: Tensor) -> bool:
    """Whether neve multiplies by a weight `[..., N, K]` of 8 or 16 bits as it lies in memory."""
    has_whole_vectors = weight.shape[-1] * weight.itemsize % 16 == 0
    return weight.dtype in (*HALF, *_FORMATS) and weight.stride(-1) == 1 and has_whole_vectors


def is_served_in_int4(rows: int, columns: int, group_size: int) -> bool:
    """A `group_size` of -1 is a whole row."""
    return columns % max(group_size, 128) == 0 and max(group_size, 0) % 32 == 0 and rows % 8 == 0


def as_weight(codes: Tensor, scale: Tensor | None, block: Sequence[int] | None = None) -> Tensor | neve.Quantized:
    """Without a block, the number of scales says whether they are for rows or for whole matrices."""
    # Engines' own classes of parameters would take neve's slower route, through torch's dispatcher.
    codes, matrices = codes.data, codes.shape[:-2]
    if scale is None:
        return codes
    scale, format = scale.data, _FORMATS[codes.dtype]
    if block:
        return neve.Quantized(codes, scale, format=format, block=(block[0], block[1]))
    if scale.numel() == 1:
        return neve.Quantized(codes, scale.reshape(()), format=format)
    scale = scale.reshape(*matrices, -1, 1)
    return neve.Quantized(codes, scale, format=format, block=(-1, -1) if scale.shape[-2] == 1 else _ROW)


def as_tokens(codes: Tensor, scale: Tensor | None) -> Tensor | neve.Quantized:
    """An engine's quantised activations `[M, K]`, with one scale, one for each row, or one for each 128 columns."""
    if scale is None or scale.numel() <= len(codes):
        return as_weight(codes, scale)
    layout = "row" if scale.stride(1) == 1 else "column"
    return neve.Quantized(codes, scale, format=_FORMATS[codes.dtype], block=(1, BLOCK[1]), scale_layout=layout)


def quantized_for(w: Tensor | neve.Quantized, x: Tensor, scale_layout: str = "row") -> Tensor | neve.Quantized:
    """x in the 8 bits of a weight that has 8, in groups as wide as its blocks."""
    if isinstance(w, Tensor) or w.format not in _FORMATS.values():
        return x
    if w.block is not None and w.block[1] == BLOCK[1]:
        return neve.quantize(x, w.format, block=(1, BLOCK[1]), scale_layout=scale_layout)
    return neve.quantize(x, w.format, block=_ROW)


def _linear(
    x: Tensor, x_scale: Tensor | None, w: Tensor, w_scale: Tensor | None, block: Sequence[int], int4_packing: int,
    bias: Tensor | None, out_dtype: torch.dtype, batch_invariant: bool,
) -> Tensor:  # fmt: skip
    if int4_packing and w_scale is not None:
        weight: Any = neve.Quantized(
            w.data, w_scale.data, format="int4", block=(block[0], block[1]), packing=int4_packing
        )
    else:
        weight = as_weight(w, w_scale, block)
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    tokens = quantized_for(weight, rows, "column") if x_scale is None else as_tokens(rows, x_scale)
    bias = None if bias is None else bias.data
    out = neve.linear(tokens, weight, bias=bias, out_dtype=out_dtype, batch_invariant=batch_invariant)
    return out.view(*x.shape[:-1], len(w))


def _linear_result(x: Tensor, x_scale: Tensor | None, w: Tensor, *others: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], w.shape[0], dtype=others[-2])


# One opaque op, since engines trace a model once, drop the guards on its sizes, and run that graph for every batch.
_LIBRARY = torch.library.Library("neve_engines", "FRAGMENT")
_LIBRARY.define("linear" + torch.library.infer_schema(_linear, mutates_args=()))
_LIBRARY.impl("linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("neve_engines::linear", _linear_result, lib=_LIBRARY)


def linear(
    x: Tensor, w: Tensor, w_scale: Tensor | None = None, *, x_scale: Tensor | None = None, block: Sequence[int] = (),
    int4_packing: int = 0, bias: Tensor | None = None, out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:  # fmt: skip
    """`x @ w.T + bias`. Beside a weight of 8 bits, an x without `x_scale` is quantised first."""
    multiply = torch.ops.neve_engines.linear if torch.compiler.is_compiling() else _linear
    return multiply(x, x_scale, w, w_scale, list(block), int4_packing, bias, out_dtype or x.dtype, batch_invariant)


def took_linear(dtype: torch.dtype, w: Tensor, w_scale: Tensor | None = None, **options: Any) -> None:
    """Notes a layer that will call `linear` with these."""
    columns = w.shape[1] * (2 if options.get("int4_packing") else 1)
    call = functools.partial(linear, w.new_zeros(1, columns, dtype=dtype), w, w_scale, **options)
    START.took("linear")
    START.will_call(("linear", dtype, w.dtype, repr(options)), call)


def took_experts(dtype: torch.dtype, w_up: Tensor | neve.Quantized, w_down: Tensor | neve.Quantized) -> None:
    """Notes a layer that will call `neve.moe` with these."""
    x = w_up.data.new_zeros(1, w_up.shape[-1], dtype=dtype)
    choices = x.new_ones(1, 1, dtype=torch.float32), x.new_zeros(1, 1, dtype=torch.int32)
    key = "experts", dtype, w_up.data.dtype, getattr(w_up, "block", None)
    START.took("experts")
    START.will_call(key, lambda: neve.moe(quantized_for(w_up, x), w_up, w_down, *choices, out=torch.empty_like(x)))
    START.will_call("sort", lambda: neve.moe_sort(choices[1], 1))
