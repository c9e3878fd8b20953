"""One decoding step of lightning attention, a linear attention whose state decays."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.recurrent.kernels import LIGHTNING_ATTENTION
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs, check_axes, check_dtype, check_float, check_served_count, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows, Strided, Updated
from neve.runtime.steps import Steps


def lightning_attention_(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, slope: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Updates `state` to `exp(-slope) * state + outer(k, v)`, and reads it with q. There is no scale or softmax.

    Args:
        q, k: `[requests, heads, D]`.
        v: `[requests, heads, E]`.
        state: `[requests, heads, D, E]` in float32.
        slope: `[heads]`.
        out: where to write, shaped like v.

    Returns:
        `q @ state`, with the new state.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for float64.
    """
    result: Tensor = _OPERATOR(LightningAttention(q, k, v, state, slope, out))[0]
    return result


class LightningAttention(NamedTuple, Generic[A]):
    q: Rows[A]
    k: Rows[A]
    v: Rows[A]
    state: Updated[A]
    slope: Strided[A]
    out: Output[A]


def _check(call: LightningAttention[Array], on_gpu: bool) -> Outputs:
    q, v = call.q, call.v
    check_float(q, on_gpu)
    check_dtype(call.state, ["float32"])
    for array in (q, v):
        check_axes(array, "requests", "heads", "head dim")
    for array in (call.k, v):
        check_dtype(array, [q.dtype])
    check_shape(call.k, q.shape, "that of q")
    check_shape(v, [*q.shape[:2], v.shape[2]], "q's requests and heads")
    check_shape(call.state, [*q.shape, v.shape[2]], "that of q, then v's head dim")
    check_float(call.slope, on_gpu)
    check_shape(call.slope, [q.shape[1]], "one for each head of q")
    if on_gpu:
        check_served_count("the size of v", v.size)
        check_served_count("the head dim of q", q.shape[2], 2**30 - 1)
    return {"out": Allocation(v.shape, v.dtype)}


def _reference(call: LightningAttention[Tensor]) -> None:
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    q, k, v, slope = (x.to(dtype) for x in (call.q, call.k, call.v, call.slope))
    updated = (-slope).exp()[:, None, None] * call.state + k[..., None] * v[..., None, :]
    call.out.copy_((q[..., None] * updated).sum(-2))
    call.state.copy_(updated)


def _steps(call: LightningAttention[Array], steps: Steps) -> None:
    if call.out.size > 0:
        steps.launch(LIGHTNING_ATTENTION, {"dtype": call.q.dtype}, **call._asdict())


_OPERATOR = Operator("lightning_attention_", LightningAttention, check=_check, reference=_reference, steps=_steps)
