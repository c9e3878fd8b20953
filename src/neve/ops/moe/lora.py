"""Many low-rank adapters in one batch."""

from typing import Any

import torch
from torch import Tensor

from neve.ops.gemm.grouped_launch import Finish, GroupedProduct, Rows
from neve.ops.gemm.operand import Operand
from neve.ops.moe import rules
from neve.ops.moe.moe_sort import local_experts, sort_on_gpu
from neve.runtime.operator import Function, Operator


def lora_(y: Tensor, x: Tensor, a: Tensor, b: Tensor, adapter_ids: Tensor, *, scale: float = 1.0) -> None:
    """Adds `scale * x[t] @ a[id].T @ b[id].T` to `y[t]`, for each token t and its id.

    Args:
        y: `[tokens, N]`, which may be some columns of a wider tensor.
        x: `[tokens, K]`.
        a, b: `[adapters, rank, K]` and `[adapters, N, rank]`. Pad an adapter of lower rank with zeros.
        adapter_ids: `[tokens]`, in any order. A token whose id is out of range is left alone.
    """
    _OPERATOR.run([x, a, b, adapter_ids, y], (scale,))


def _reference(x: Tensor, a: Tensor, b: Tensor, ids: Tensor, y: Tensor, scale: float) -> None:
    exact, local = torch.promote_types(x.dtype, torch.float32), local_experts(ids, None, len(a))
    for adapter in local[local >= 0].unique().tolist():
        own = local == adapter
        low = (x[own].to(exact) @ a[adapter].to(exact).T).to(x.dtype)
        y[own] = y[own] + (scale * (low.to(exact) @ b[adapter].to(exact).T)).to(y.dtype)


def _find(x: Tensor, a: Tensor, b: Tensor, ids: Tensor, y: Tensor, scale: float) -> Function:
    if y.numel() == 0:
        return lambda *_: None
    tokens, (adapters, rank, _) = len(x), a.shape
    shrink = GroupedProduct(Operand(x), Operand(a), x.dtype, tokens, adapters)
    expand = GroupedProduct(Operand(x.new_empty(0, rank)), Operand(b), x.dtype, tokens, adapters)

    def run(x: Tensor, a: Tensor, b: Tensor, ids: Tensor, _: Any, y: Tensor, scale: float) -> None:
        (order, offsets), low = sort_on_gpu(ids, None, adapters), x.new_empty(tokens, rank)
        shrink(Operand(x), Operand(a), None, low, Rows(offsets, order=order, slots_per_token=1), Finish())
        finish = Finish(scatters=True, accumulates=True, factor=scale)
        expand(Operand(low), Operand(b), None, y, Rows(offsets, order=order), finish)

    return run


_TENSORS = ("x", "a", "b", "adapter_ids")
_OPERATOR = Operator(
    "lora_",
    inputs=_TENSORS,
    updated=("y",),
    required=(*_TENSORS, "y"),
    strided=("adapter_ids",),
    constants="float scale",
    plan=rules.plan_lora,
    reference=_reference,
    find=_find,
)
