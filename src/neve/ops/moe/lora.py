"""Many low-rank adapters in one batch."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.gemm.checks import check_operands, check_weight
from neve.ops.gemm.grouped.steps import Epilogue, Segments, launch_grouped_linear
from neve.ops.moe.choices import check_choices, choice_ranges, local_experts, sorted_by_expert
from neve.ops.quant.encoded import Encoded
from neve.ops.quant.operand import Operand
from neve.runtime.arrays import Array
from neve.runtime.checks import Outputs, check_axes, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows, Strided, Updated
from neve.runtime.steps import Steps


def lora_(y: Tensor, x: Tensor, a: Tensor, b: Tensor, adapter_ids: Tensor, *, scale: float = 1.0) -> None:
    """Adds `scale * x[t] @ a[id].T @ b[id].T` to `y[t]`, for each token t and its id.

    Args:
        y: `[tokens, N]`, which may be some columns of a wider tensor.
        x: `[tokens, K]`.
        a, b: `[adapters, rank, K]` and `[adapters, N, rank]`. Pad an adapter of lower rank with zeros.
        adapter_ids: `[tokens]`, in any order. A token whose id is out of range is left alone.
        scale: multiplies what is added.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for float32, more than 1,024 adapters, or a K or rank that is no multiple of 8.
    """
    _OPERATOR(Lora(x, a, b, adapter_ids, y, scale))


class Lora(NamedTuple, Generic[A]):
    x: Rows[A]
    a: Rows[A]
    b: Rows[A]
    adapter_ids: Strided[A]
    y: Updated[A]
    scale: float


def _check(call: Lora[Array], on_gpu: bool) -> Outputs:
    check_operands([Operand(array) for array in (call.x, call.a, call.b, call.y)], on_gpu)
    check_axes(call.x, "tokens", "K")
    check_axes(call.a, "adapters", "rank", "K")
    check_axes(call.b, "adapters", "N", "rank")
    (tokens, depth), (adapters, features, rank) = call.x.shape, call.b.shape
    check_shape(call.a, [adapters, rank, depth], "the adapters and the rank of b, and the width of x")
    check_shape(call.y, [tokens, features], "the tokens of x, and the rows of b")
    check_shape(call.adapter_ids, [tokens], "one for each token of x")
    check_choices(call.adapter_ids, None, "the number of adapters in a", adapters, tokens, on_gpu)
    for weight in (call.a, call.b):
        check_weight(weight, None, None, on_gpu)
    return {}


def _reference(call: Lora[Tensor]) -> None:
    x, a, b, ids, y, scale = call
    exact, local = torch.promote_types(x.dtype, torch.float32), local_experts(ids, None, len(a))
    for adapter in local[local >= 0].unique().tolist():
        chosen = local == adapter
        low = (x[chosen].to(exact) @ a[adapter].to(exact).T).to(x.dtype)
        y[chosen] = y[chosen] + (scale * (low.to(exact) @ b[adapter].to(exact).T)).to(y.dtype)


def _steps(call: Lora[Array], steps: Steps) -> None:
    if call.y.size == 0:
        return
    adapters, rank, _ = call.a.shape
    order, offsets = sorted_by_expert(call.adapter_ids, None, adapters, steps)
    segments, low = Segments(offsets, order=order), steps.empty((call.x.shape[0], rank), call.x.dtype)
    launch_grouped_linear(
        Encoded(call.x), Encoded(call.a), None, low, segments._replace(slots_per_token=1), Epilogue(), steps
    )
    epilogue = Epilogue(scatters=True, accumulates=True, factor=call.scale)
    launch_grouped_linear(Encoded(low), Encoded(call.b), None, call.y, segments, epilogue, steps, is_second=True)


_OPERATOR = Operator(
    "lora_", Lora, check=_check, reference=_reference, steps=_steps,
    ranges=lambda call: choice_ranges("adapter_ids", call.adapter_ids, None, len(call.a)),
)  # fmt: skip
