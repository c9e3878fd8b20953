"""Groups the tokens' choices by expert."""

import torch
from torch import Tensor

from neve.ops.moe import rules
from neve.ops.moe.kernels import MOE_SORT
from neve.runtime.launch import find_launch
from neve.runtime.operator import Operator
from neve.runtime.rules import ceil_div

_SLOTS_AT_ONCE, _MOST_BLOCKS = 1024, 64
_FEW_TURNS = 2  # Which take one block less time than a second kernel would.


def moe_sort(
    ids: Tensor, num_experts: int, *, align: int = 1, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`order` and `offsets`: expert e has `order[offsets[e] : offsets[e + 1]]`, rising indices of the flat ids.

    Args:
        ids: `[tokens, top_k]` or `[tokens]`. Those out of range are left out.
        align: pad each expert's indices to a multiple of this. Padding, and the rest of `order`, is `ids.numel()`.
        expert_map: for each id its expert here, or -1.
    """
    order, offsets = _OPERATOR.run([ids, expert_map, None, None], (num_experts, align))[-2:]
    return order, offsets


def sort_on_gpu(ids: Tensor, expert_map: Tensor | None, experts: int) -> tuple[Tensor, Tensor]:
    """For other ops, which have checked the arguments."""
    order, offsets = ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(experts + 1, dtype=torch.int32)
    launch_sort(ids, expert_map, order, offsets, 1)
    return order, offsets


def launch_sort(
    ids: Tensor, expert_map: Tensor | None, order: Tensor, offsets: Tensor, align: int, run_ids: Tensor | None = None,
    total: Tensor | None = None, lowest_id: int = 0,
) -> None:  # fmt: skip
    blocks = min(ceil_div(ids.numel(), _SLOTS_AT_ONCE), _MOST_BLOCKS)
    counts = order.new_empty(blocks, len(offsets) - 1) if blocks > _FEW_TURNS else None
    function = find_launch(MOE_SORT, ids.get_device()).function
    function(ids, expert_map, order, offsets, run_ids, total, counts, align, lowest_id)


def local_experts(ids: Tensor, expert_map: Tensor | None, experts: int) -> Tensor:
    """-1 for one that is not here."""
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


_OPERATOR = Operator(
    "moe_sort",
    inputs=("ids", "expert_map"),
    outputs=("order", "offsets"),
    required=("ids",),
    strided=("ids", "expert_map"),
    constants="int align",
    plan=rules.plan_sort,
    reference=sort_reference,
    find=lambda *_: launch_sort,
)
