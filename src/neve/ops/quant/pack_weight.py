"""Puts a 4-bit weight into the order in which `linear` reads it fastest.

Users store the result, so version 1 stays as it is:

- Codes move within runs of 32 columns, so that each word holds the eight that one thread gives the tensor cores
  (`reference.pack_codes`).
- FP4's scales are swizzled.
- INT4's are `[..., groups, N]`, each a float32 with the zero point in place of its low four bits.
"""

import dataclasses
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.quant import formats, reference
from neve.ops.quant.encoded import encoded
from neve.ops.quant.formats import CODES, MIDDLE_ZERO, PACKING, Block
from neve.ops.quant.operand import Operand, check_quantized, operand_of, packed_scale_layout
from neve.ops.quant.quantized import Quantized
from neve.runtime.arrays import Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output


def pack_weight(w: Quantized) -> Quantized:
    """Reorders a 4-bit weight for the GEMM kernels. The order is the same on every GPU.

    Args:
        w: `[..., N, K]`. One that is packed already, or has more than 4 bits, is returned as it is.

    Returns:
        A weight with the same values and shape.

    Raises:
        ValueError, TypeError: if K is no multiple of 32, or w's tensors do not fit its format.
    """
    if not isinstance(w, Quantized):
        raise TypeError(f"w must be a Quantized, not {type(w).__name__}")
    if w.packing or CODES[w.encoding.code].bits != 4:
        return w
    zeros = w.zeros.contiguous() if isinstance(w.zeros, Tensor) else w.zeros
    data, scale = _OPERATOR(PackWeight(operand_of(w)._replace(zeros=zeros)))
    layout, block = "row" if w.format == "int4" else "swizzled", _packed_block(w.block)
    return dataclasses.replace(w, data=data, scale=scale, zeros=None, block=block, scale_layout=layout, packing=PACKING)


class PackWeight(NamedTuple, Generic[A]):
    w: Operand[A]
    data: Output[A] = None
    scale: Output[A] = None


def _packed_block(block: Block | None) -> Block:
    return 1, (-1 if block is None else block[1])


def _check(call: PackWeight[Array], on_gpu: bool) -> Outputs:
    shape, format = check_quantized(call.w, "w", on_gpu), str(call.w.format)
    scale = packed_scale_layout("w", shape, format, _packed_block(call.w.block))
    return {"data": formats.data_layout("w", shape, format), "scale": scale}


def _reference(call: PackWeight[Tensor]) -> None:
    w = encoded(call.w)
    assert w.scale is not None
    call.data.copy_(reference.pack_codes(w.data))
    if w.scale.dtype != torch.float32:
        call.scale.copy_(w.scale if w.swizzled else reference.swizzle(w.scale))
        return
    words = torch.atleast_2d(w.scale.view(torch.int32) & ~15 | (MIDDLE_ZERO if w.zeros is None else w.zeros & 15))
    block_of_row = torch.arange(w.data.shape[-2], device=w.data.device) // w.block_rows
    call.scale.view(torch.int32).copy_(words[..., block_of_row, :].mT)


# It runs once for a weight, so torch's own kernels serve on a GPU too.
_OPERATOR = Operator("pack_weight", PackWeight, check=_check, reference=_reference, steps=None)
