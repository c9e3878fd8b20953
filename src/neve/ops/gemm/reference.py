"""The pieces that the GEMMs' references share."""

import torch
from torch import Tensor

from neve.ops.quant.encoded import Encoded, values_of


def exact_dtype(*involved: Tensor) -> torch.dtype:
    """The dtype in which a reference computes."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in involved) else torch.float32


def multiply_by_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix.T` a row at a time, as BLAS chooses its order of summation by their number."""
    return torch.stack([matrix @ row.clone() for row in rows])


def multiply_by_matrix(rows: Tensor, w: Encoded[Tensor], index: int, bias: Tensor | None) -> Tensor:
    """Multiplies by one matrix of a batch."""
    scale, zeros = (part if part is None or part.dim() < 3 else part[index] for part in (w.scale, w.zeros))
    global_scale = w.global_scale if w.global_scale is None or w.global_scale.numel() == 1 else w.global_scale[index]
    matrix = w._replace(data=w.data[index], scale=scale, zeros=zeros, global_scale=global_scale)
    sums = multiply_by_rows(rows, values_of(matrix, rows.dtype))
    return sums if bias is None else sums + (bias[index] if bias.dim() == 2 else bias)
