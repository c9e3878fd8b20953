"""Routing and sorting into the caller's buffers, which only the peers' interfaces need."""

from typing import Any

import torch
from torch import Tensor

from neve.ops.moe import rules
from neve.ops.moe.moe_route import ROUTE
from neve.ops.moe.moe_sort import launch_sort, sort_reference
from neve.runtime.operator import Operator


def route_(weights: Tensor, ids: Tensor, logits: Tensor, score: str, renormalize: bool, bias: Tensor | None) -> None:
    ROUTE.run([logits, bias, weights, ids], (ids.shape[-1], score, renormalize, 1, 1, 1.0))


def align_(
    ids: Tensor, order: Tensor, run_ids: Tensor, total: Tensor, *, groups: int, align: int, lowest_id: int
) -> None:
    """`moe_sort` of the `groups` ids from `lowest_id` on.

    `run_ids` gets the id that each `align` places of `order` have, and `total` the number of places in use.
    """
    _ALIGN.run([ids, order, run_ids, total, None], (groups, align, lowest_id))


def _reference(
    ids: Tensor, order: Tensor, run_ids: Tensor, total: Tensor, offsets: Tensor, align: int, lowest_id: int
) -> None:
    whole = order.new_empty(max(len(order), ids.numel() + (len(offsets) - 1) * (align - 1)))
    sort_reference(ids.long() - lowest_id, None, whole, offsets, align)
    of_runs = torch.repeat_interleave(offsets.diff() // align)[: len(run_ids)] + lowest_id
    order.copy_(whole[: len(order)])
    run_ids[: len(of_runs)], total[0] = of_runs, offsets[-1].clamp(max=len(order) // align * align)


def _launch(ids: Tensor, order: Tensor, run_ids: Tensor, total: Tensor, *rest: Any) -> None:
    offsets, align, lowest_id = rest[-3:]
    launch_sort(ids, None, order, offsets, align, run_ids, total, lowest_id)


_BUFFERS = ("order", "run_ids", "total")
_ALIGN = Operator(
    "moe_align",
    inputs=("ids",),
    updated=_BUFFERS,
    outputs=("offsets",),
    required=("ids", *_BUFFERS),
    strided=("ids",),
    constants="int align, int lowest_id",
    plan=rules.plan_align,
    reference=_reference,
    find=lambda *_: _launch,
)
