"""The tokens' choices of experts or adapters: their checks, and their sort by expert."""

from collections.abc import Iterator

import torch
from torch import Tensor

from neve.ops.moe.kernels import MOE_SORT
from neve.runtime.arrays import Array, ceil_div
from neve.runtime.checks import INDICES, as_positive, check_axes, check_dtype, check_served_count
from neve.runtime.ranges import PADDING, Range
from neve.runtime.steps import Steps

MOST_EXPERTS, MOST_SLOTS = 1024, 2**30
_SLOTS_AT_ONCE, _MOST_BLOCKS = 1024, 64
# One block takes so many turns in less time than a second kernel would take.
_FEW_TURNS = 2


def check_choices(ids: Array, expert_map: Array | None, what: str, experts: int, slots: int, on_gpu: bool) -> None:
    """`what` names the count `experts` in errors. `slots` counts the choices, and any padding."""
    check_dtype(ids, INDICES)
    as_positive(what, experts)
    if expert_map is not None:
        check_dtype(expert_map, INDICES)
        check_axes(expert_map, "all experts")
        as_positive("the length of expert_map", expert_map.shape[0])
    if on_gpu:
        check_served_count(what, experts, MOST_EXPERTS)
        check_served_count(f"the size of {ids.name}, with any padding,", slots, MOST_SLOTS)


def choice_ranges(name: str, ids: Tensor, expert_map: Tensor | None, experts: int) -> Iterator[Range]:
    yield Range(name, ids, PADDING, (experts if expert_map is None else len(expert_map)) - 1)
    yield Range("expert_map", expert_map, PADDING, experts - 1)


def local_experts(ids: Tensor, expert_map: Tensor | None, experts: int) -> Tensor:
    """Gives the references each choice's place in the weights, or -1 if the expert is not here."""
    ids = ids.long()
    if expert_map is not None:
        ids = expert_map[ids.clamp(0, len(expert_map) - 1)].long().masked_fill((ids < 0) | (ids >= len(expert_map)), -1)
    return ids.masked_fill((ids < 0) | (ids >= experts), -1)


def sort_reference(ids: Tensor, expert_map: Tensor | None, order: Tensor, offsets: Tensor, align: int) -> None:
    local = local_experts(ids, expert_map, len(offsets) - 1).flatten()
    order.fill_(len(local))
    offsets[0] = start = 0
    for expert in range(len(offsets) - 1):
        (slots,) = torch.where(local == expert)
        order[start : start + len(slots)] = slots
        offsets[expert + 1] = start = start + len(slots) + -len(slots) % align


def sort_into(
    order: Array, offsets: Array, ids: Array, expert_map: Array | None, steps: Steps,
    *, align: int = 1, run_ids: Array | None = None, total: Array | None = None, lowest_id: int = 0,
) -> None:  # fmt: skip
    blocks = min(ceil_div(ids.size, _SLOTS_AT_ONCE), _MOST_BLOCKS)
    counts = steps.empty((blocks, offsets.shape[0] - 1), "int32") if blocks > _FEW_TURNS else None
    steps.launch(
        MOE_SORT, {}, ids=ids, expert_map=expert_map, order=order, offsets=offsets, run_ids=run_ids, total=total,
        counts=counts, align=align, lowest_id=lowest_id,
    )  # fmt: skip


def sorted_by_expert(ids: Array, expert_map: Array | None, experts: int, steps: Steps) -> tuple[Array, Array]:
    """The order and the offsets, in scratch."""
    order, offsets = steps.empty((ids.size,), "int32"), steps.empty((experts + 1,), "int32")
    sort_into(order, offsets, ids, expert_map, steps)
    return order, offsets
