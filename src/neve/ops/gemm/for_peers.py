"""Products that only the peers' interfaces need."""

from collections.abc import Sequence

from torch import Tensor

from neve.ops.gemm.linear import linear


def linear_each(xs: Sequence[Tensor], ws: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    """`linear` for problems of different shapes, a launch each. All their shapes are checked before the first."""
    if not len(xs) == len(ws) == len(outs):
        raise ValueError(f"xs, ws and outs must be equally long, not {len(xs)}, {len(ws)} and {len(outs)}")
    for index, (x, w, out) in enumerate(zip(xs, ws, outs, strict=True)):
        if x.dim() != 2 or out.dim() != 2 or (out.shape[0], *w.shape) != (x.shape[0], out.shape[1], x.shape[1]):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, w, out))
            raise ValueError(f"problem {index} must be [M, K], [N, K] and [M, N], not {shapes}")
    for x, w, out in zip(xs, ws, outs, strict=True):
        linear(x, w, out=out)
