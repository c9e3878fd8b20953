"""`sgl_kernel.top_k`"""

from torch import Tensor


def fast_topk(values: Tensor, topk: int, dim: int) -> tuple[Tensor, Tensor]:
    return values.max(dim, keepdim=True) if topk == 1 else values.topk(topk, dim)
