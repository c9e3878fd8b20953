"""One decoding step of lightning attention, a linear attention whose state decays."""

import torch
from torch import Tensor

from neve.ops.attention import rules
from neve.ops.attention.kernels import LIGHTNING_ATTENTION
from neve.runtime import tensors
from neve.runtime.launch import find_launch
from neve.runtime.library import define_op


def lightning_attention_(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, slope: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Updates `state` to `exp(-slope) * state + outer(k, v)`, and returns `q @ state`. There is no scale or softmax.

    Args:
        q, k: `[requests, heads, D]`.
        v, out: `[requests, heads, E]`.
        state: `[requests, heads, D, E]` in float32.
        slope: `[heads]`.
    """
    arrays = tensors.describe({"q": q, "k": k, "v": v, "state": state, "slope": slope}, {"out": out})
    rules.check_lightning_attention(arrays, tensors.needs_kernel(q))
    tensors.check_rows(q=q, k=k, v=v, state=state, out=out)
    tensors.check_writable(state=state, out=out)
    if out is None:
        out = v.new_empty(v.shape)
    _OP(q, k, v, state, slope, out)
    return out


def _reference(q: Tensor, k: Tensor, v: Tensor, state: Tensor, slope: Tensor, out: Tensor) -> None:
    dtype = torch.promote_types(q.dtype, torch.float32)
    updated = (-slope.to(dtype)).exp()[:, None, None] * state + k.to(dtype)[..., None] * v.to(dtype)[..., None, :]
    out.copy_((q.to(dtype)[..., None] * updated).sum(-2))
    state.copy_(updated)


def _launch(q: Tensor, k: Tensor, v: Tensor, state: Tensor, slope: Tensor, out: Tensor) -> None:
    if out.numel() > 0:
        launch = find_launch(LIGHTNING_ATTENTION, q.get_device(), dtype=tensors.dtype_name(q))
        launch.function(q, k, v, state, slope, state, out)


_OP = define_op(
    "lightning_attention_(Tensor q, Tensor k, Tensor v, Tensor(a!) state, Tensor slope, Tensor(b!) out) -> ()",
    cpu=_reference,
    cuda=_launch,
)
