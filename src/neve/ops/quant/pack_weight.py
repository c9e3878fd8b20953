"""Puts a 4-bit weight into the order in which `linear` reads it fastest.

Users store the result, so version 1 stays as it is:

- Codes move within runs of 32 columns, so that each word holds the eight that one thread gives the tensor cores
  (`reference.pack_codes`).
- FP4's scales are swizzled.
- INT4's are `[..., groups, N]`, each a float32 with the zero point in place of its low four bits.
"""

import dataclasses

import torch
from torch import Tensor

from neve.ops.quant import reference, rules
from neve.ops.quant.formats import CODES, MIDDLE_ZERO, PACKING
from neve.ops.quant.quantized import Quantized
from neve.runtime.operator import Operator


def pack_weight(w: Quantized) -> Quantized:
    """The same weight `[..., N, K]` in the kernel's own order, on any GPU. One that has it already is returned."""
    if not isinstance(w, Quantized):
        raise TypeError(f"w must be a Quantized, not {type(w).__name__}")
    if w.packing or CODES[w.encoding.code].bits != 4:
        return w
    data, scale = _OPERATOR.run([w.data, w.scale, w.zeros, None, None], (w.encoding,))[-2:]
    layout = "row" if w.format == "int4" else "swizzled"
    block = rules.packed_block(w.block)
    return dataclasses.replace(w, data=data, scale=scale, zeros=None, block=block, scale_layout=layout, packing=PACKING)


def _pack(
    data: Tensor, scale: Tensor, zeros: Tensor | None, out: Tensor, out_scale: Tensor, block_rows: int, swizzled: bool
) -> None:
    out.copy_(reference.pack_codes(data))
    if scale.dtype != torch.float32:
        out_scale.copy_(scale if swizzled else reference.swizzle(scale))
        return
    words = torch.atleast_2d(scale.view(torch.int32) & ~15 | (MIDDLE_ZERO if zeros is None else zeros & 15))
    block_of_row = torch.arange(data.shape[-2], device=data.device) // block_rows
    out_scale.view(torch.int32).copy_(words[..., block_of_row, :].mT)


# It runs once for a weight, so torch's own kernels serve on a GPU too.
_OPERATOR = Operator(
    "pack_weight",
    inputs=("w.data", "w.scale", "w.zeros"),
    outputs=("out", "out.scale"),
    required=("w.data", "w.scale"),
    strided=("w.scale", "w.zeros"),
    constants="SymInt block_rows, bool swizzled",
    plan=rules.plan_pack_weight,
    reference=_pack,
    find=lambda *_: _pack,
)
