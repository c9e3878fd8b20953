"""Groups the tokens' choices by expert."""

from typing import Generic, NamedTuple

from torch import Tensor

from neve.ops.moe.choices import check_choices, choice_ranges, sort_into, sort_reference
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs, as_positive, check_axes
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Strided
from neve.runtime.steps import Steps


def moe_sort(
    ids: Tensor, num_experts: int, *, align: int = 1, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Sorts the places of the flattened `ids` by the expert that they name.

    Args:
        ids: `[tokens, top_k]` or `[tokens]`. Those out of range are left out.
        num_experts: how many there are here.
        align: pad each expert's places to a multiple of this. Padding, and the rest of `order`, is `ids.numel()`.
        expert_map: for each id its expert here, or -1.

    Returns:
        `order` and `offsets`, in int32. Expert e has `order[offsets[e] : offsets[e + 1]]`, rising.

    Raises:
        ValueError, TypeError: for ids that are not integers, or counts below 1.
        UnsupportedError: on a GPU, for more than 1,024 experts.
    """
    order, offsets = _OPERATOR(MoeSort(ids, expert_map, num_experts, align))
    return order, offsets


class MoeSort(NamedTuple, Generic[A]):
    ids: Strided[A]
    expert_map: Strided[A] | None
    num_experts: int
    align: int
    order: Output[A] = None
    offsets: Output[A] = None


def check_sort(call: MoeSort[Array], on_gpu: bool) -> Outputs:
    if call.ids.ndim != 1:
        check_axes(call.ids, "tokens", "top_k")
    experts, align = as_positive("num_experts", call.num_experts), as_positive("align", call.align)
    room = call.ids.size + experts * (align - 1)
    check_choices(call.ids, call.expert_map, "num_experts", experts, room, on_gpu)
    return {"order": Allocation((room,), "int32"), "offsets": Allocation((experts + 1,), "int32")}


def _reference(call: MoeSort[Tensor]) -> None:
    sort_reference(call.ids, call.expert_map, call.order, call.offsets, call.align)


def _steps(call: MoeSort[Array], steps: Steps) -> None:
    sort_into(call.order, call.offsets, call.ids, call.expert_map, steps, align=call.align)


_OPERATOR = Operator(
    "moe_sort", MoeSort, check=check_sort, reference=_reference, steps=_steps,
    ranges=lambda call: choice_ranges("ids", call.ids, call.expert_map, call.num_experts),
)  # fmt: skip
