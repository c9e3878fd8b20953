"""Puts a 4-bit weight into the order in which `linear` reads it fastest.

Users store the result, so each version stays as it is. In version 1:

- Codes move within runs of 32 columns, so that each word holds the eight that one thread gives the tensor cores
  (`reference.pack_codes`).
- FP4's scales are swizzled.
- INT4's are `[..., groups, N]`, each a float32 with the zero point in place of its low four bits.

In groups of 32 those scales are a fifth of all the bytes. So version 2, for INT4 in such groups with no zero points,
has `[..., ceil(groups / 2), N]` words of two bfloat16, the even group's in the low half. Its codes are version 1's.
"""

import dataclasses
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.quant import formats, reference
from neve.ops.quant.encoded import encoded
from neve.ops.quant.formats import CODES, MIDDLE_ZERO, PAIRED_BLOCK, PAIRED_SCALES, Block
from neve.ops.quant.operand import Operand, check_quantized, operand_of, packed_scale_layout
from neve.ops.quant.quantized import Quantized
from neve.runtime.arrays import Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output
from neve.runtime.tensors import host_may_read


def pack_weight(w: Quantized, *, packing: int | None = None) -> Quantized:
    """Reorders a 4-bit weight for the GEMM kernels. The order is the same on every GPU.

    Args:
        w: `[..., N, K]`. One that is packed already, or has more than 4 bits, is returned as it is.
        packing: the order's version. 2 is smaller and faster, but holds only INT4 in groups of 32 whose zero points
            are 8 and whose scales are values of bfloat16. By default it is taken if w's values are seen to allow it.

    Returns:
        A weight with the same values and shape.

    Raises:
        ValueError, TypeError: if K is no multiple of 32, or w's tensors do not fit its format or `packing`.
    """
    if not isinstance(w, Quantized):
        raise TypeError(f"w must be a Quantized, not {type(w).__name__}")
    if packing is not None and (type(packing) is not int or packing not in formats.PACKINGS):
        raise ValueError(f"packing must be None, 1 or 2, not {packing!r}")
    if w.packing or CODES[w.encoding.code].bits != 4:
        return w
    version = PAIRED_SCALES if packing != 1 and _scales_can_pair(w) else 1
    if packing not in (None, version):
        raise ValueError(
            f"packing {packing} needs int4 in blocks of {PAIRED_BLOCK}, zero points of 8 and scales that bfloat16 "
            "holds exactly, and must be able to read them: not in compiled code, a CUDA graph or a meta tensor"
        )
    zeros = w.zeros.contiguous() if isinstance(w.zeros, Tensor) else w.zeros
    data, scale = _OPERATOR(PackWeight(operand_of(w)._replace(zeros=zeros), version))
    layout, block = "row" if w.format == "int4" else "swizzled", _packed_block(w.block)
    return dataclasses.replace(w, data=data, scale=scale, zeros=None, block=block, scale_layout=layout, packing=version)


def _scales_can_pair(w: Quantized) -> bool:
    tensors = [w.scale] if w.zeros is None else [w.scale, w.zeros]
    if (w.format, w.block) != ("int4", PAIRED_BLOCK) or not all(map(host_may_read, tensors)):
        return False
    is_symmetric = w.zeros is None or bool((w.zeros == MIDDLE_ZERO).all())
    return is_symmetric and torch.equal(w.scale.bfloat16().to(w.scale.dtype), w.scale)


class PackWeight(NamedTuple, Generic[A]):
    w: Operand[A]
    version: int
    data: Output[A] = None
    scale: Output[A] = None


def _packed_block(block: Block | None) -> Block:
    return 1, (-1 if block is None else block[1])


def _check(call: PackWeight[Array], on_gpu: bool) -> Outputs:
    shape, format = check_quantized(call.w, "w", on_gpu), str(call.w.format)
    scale = packed_scale_layout("w", shape, format, _packed_block(call.w.block), call.version)
    return {"data": formats.data_layout("w", shape, format), "scale": scale}


def _reference(call: PackWeight[Tensor]) -> None:
    w = encoded(call.w)
    assert w.scale is not None
    call.data.copy_(reference.pack_codes(w.data))
    if w.scale.dtype != torch.float32:
        call.scale.copy_(w.scale if w.swizzled else reference.swizzle(w.scale))
        return
    if call.version == PAIRED_SCALES:
        pairs = F.pad(w.scale, (0, w.scale.shape[-1] % 2)).bfloat16().contiguous()
        call.scale.view(torch.int32).copy_(pairs.view(torch.int32).mT)
        return
    words = torch.atleast_2d(w.scale.view(torch.int32) & ~15 | (MIDDLE_ZERO if w.zeros is None else w.zeros & 15))
    block_of_row = torch.arange(w.data.shape[-2], device=w.data.device) // w.block_rows
    call.scale.view(torch.int32).copy_(words[..., block_of_row, :].mT)


# It runs once for a weight, so torch's own kernels serve on a GPU too.
_OPERATOR = Operator("pack_weight", PackWeight, check=_check, reference=_reference, steps=None)
