"""`flashinfer.quantization`"""

import torch
from torch import Tensor

from neve.compat.batches import offsets_of
from neve.ops.extras.packbits import packbits as _packbits


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    return _packbits(x.bool(), bitorder=bitorder)


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """Waits for the device, which knows the result's size."""
    offsets = offsets_of((indptr.diff() + 7) // 8).int()
    out = x.new_empty(int(offsets[-1]), dtype=torch.uint8)
    return _packbits(x.bool(), bitorder=bitorder, offsets=indptr, out_offsets=offsets, out=out), offsets
