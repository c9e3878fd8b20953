"""`moe_sort` into the buffers of engines' block-aligned MoE kernels."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.moe.choices import MOST_SLOTS, sort_into, sort_reference
from neve.ops.moe.moe_sort import MoeSort, check_sort
from neve.runtime.arrays import Array
from neve.runtime.checks import Outputs, check_axes, check_dtype, check_served_count
from neve.runtime.operator import Operator
from neve.runtime.records import A, Strided, Updated
from neve.runtime.steps import Steps


def moe_align_(
    ids: Tensor, order: Tensor, run_ids: Tensor, total: Tensor, *, groups: int, align: int, lowest_id: int
) -> None:
    """Sorts the `groups` ids from `lowest_id` on.

    `run_ids` gets the id that each `align` places of `order` have, and `total` the number of places in use.
    """
    _OPERATOR(MoeAlign(ids, order, run_ids, total, groups, align, lowest_id))


class MoeAlign(NamedTuple, Generic[A]):
    ids: Strided[A]
    order: Updated[A]
    run_ids: Updated[A]
    total: Updated[A]
    groups: int
    align: int
    lowest_id: int


def _check(call: MoeAlign[Array], on_gpu: bool) -> Outputs:
    check_sort(MoeSort(call.ids, None, call.groups, call.align), on_gpu)
    # Callers whose ids are never negative leave no room for such a group.
    room = call.ids.size + min(call.groups + call.lowest_id, call.ids.size) * (call.align - 1)
    for buffer, least in ((call.order, room), (call.run_ids, room // call.align), (call.total, 1)):
        check_dtype(buffer, ["int32"])
        check_axes(buffer, "entries")
        if buffer.shape[0] < least:
            raise ValueError(f"{buffer.name} has {buffer.shape[0]} entries, but these ids may need {least}")
    if on_gpu:
        check_served_count("the length of order", call.order.shape[0], MOST_SLOTS)
    return {}


def _reference(call: MoeAlign[Tensor]) -> None:
    ids, order, run_ids, total, groups, align, lowest_id = call
    whole, offsets = order.new_empty(max(len(order), ids.numel() + groups * (align - 1))), order.new_empty(groups + 1)
    sort_reference(ids.long() - lowest_id, None, whole, offsets, align)
    of_runs = torch.repeat_interleave(offsets.diff() // align)[: len(run_ids)] + lowest_id
    order.copy_(whole[: len(order)])
    run_ids[: len(of_runs)], total[0] = of_runs, offsets[-1].clamp(max=len(order) // align * align)


def _steps(call: MoeAlign[Array], steps: Steps) -> None:
    sort_into(
        call.order, steps.empty((call.groups + 1,), "int32"), call.ids, None, steps, align=call.align,
        run_ids=call.run_ids, total=call.total, lowest_id=call.lowest_id,
    )  # fmt: skip


_OPERATOR = Operator("moe_align", MoeAlign, check=_check, reference=_reference, steps=_steps)
