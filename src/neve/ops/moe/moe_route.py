"""From a router's logits to each token's experts."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.moe.choices import MOST_EXPERTS, MOST_SLOTS
from neve.ops.moe.kernels import MOE_ROUTE
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import (
    Outputs,
    as_choice,
    as_positive,
    check_axes,
    check_float,
    check_served_count,
    check_shape,
)
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows, Strided
from neve.runtime.steps import Steps

# A warp routes a token, with a lane for each of its choices and for each group.
_LANES = 32


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's top-k experts.

    Args:
        logits: `[tokens, experts]`.
        top_k: how many to choose.
        score: "softmax" over all experts, or "sigmoid".
        renormalize: make the chosen weights add up to 1. With "softmax" that is a softmax after the top-k.
        bias: `[experts]`, added to the scores for the choice, but not to the weights.
        groups, top_groups: choose only from the best of so many runs of experts. A group counts by its best expert,
            or with a bias by the sum of its best two.
        scale: multiplies the weights last.
        out: where to write the weights and the ids.

    Returns:
        The float32 weights and the int32 ids, both `[tokens, top_k]` with the best first.

    Raises:
        ValueError, TypeError: if the groups do not divide the experts, or leave fewer than `top_k`.
        UnsupportedError: on a GPU, for more than 1,024 experts, or a `top_k` or `groups` over 32.
    """
    weights, ids = (None, None) if out is None else out
    weights, ids = _OPERATOR(MoeRoute(logits, bias, top_k, score, renormalize, groups, top_groups, scale, weights, ids))
    return weights, ids


class MoeRoute(NamedTuple, Generic[A]):
    logits: Rows[A]
    bias: Strided[A] | None
    top_k: int
    score: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    weights: Output[A]
    ids: Output[A]


def _check(call: MoeRoute[Array], on_gpu: bool) -> Outputs:
    check_float(call.logits, on_gpu)
    check_axes(call.logits, "tokens", "experts")
    (tokens, experts), top_k = call.logits.shape, as_positive("top_k", call.top_k)
    groups, top_groups = as_positive("groups", call.groups), as_positive("top_groups", call.top_groups)
    if call.bias is not None:
        check_float(call.bias, on_gpu)
        check_shape(call.bias, [experts], "one for each column of logits")
    if experts % groups != 0 or top_groups > groups:
        raise ValueError(
            f"groups must divide the {experts} experts and be at least top_groups, {top_groups}, not {groups}"
        )
    if top_k > experts // groups * top_groups:
        raise ValueError(f"top_k is {top_k}, but logits leaves only {experts // groups * top_groups} experts to choose")
    if on_gpu:
        check_served_count("the number of tokens in logits", tokens, MOST_SLOTS)
        check_served_count("the number of experts in logits", experts, MOST_EXPERTS)
        check_served_count("top_k", top_k, _LANES)
        check_served_count("groups", groups, _LANES)
    as_choice("score", call.score, ("softmax", "sigmoid"))
    return {"weights": Allocation((tokens, top_k), "float32"), "ids": Allocation((tokens, top_k), "int32")}


def _reference(call: MoeRoute[Tensor]) -> None:
    logits = call.logits.to(torch.promote_types(call.logits.dtype, torch.float32)).contiguous()
    scores = logits.sigmoid() if call.score == "sigmoid" else logits.softmax(-1)
    keys = logits if call.bias is None else scores + call.bias
    ranked = _best_first(keys)
    if call.top_groups < call.groups:
        size = keys.shape[-1] // call.groups
        members = _without_nan(keys).unflatten(-1, (call.groups, size))
        of_groups = members.topk(1 if call.bias is None else min(2, size)).values.sum(-1)
        dropped = _best_first(of_groups).argsort() >= call.top_groups
        ranked = ranked.gather(1, dropped.gather(1, ranked // size).argsort(stable=True))
    call.ids.copy_(ranked[:, : call.top_k])
    chosen = scores.gather(1, call.ids.long())
    call.weights.copy_((chosen / (chosen.sum(-1, keepdim=True) + 1e-20) if call.renormalize else chosen) * call.scale)


def _without_nan(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys.isnan(), -torch.inf)


def _best_first(keys: Tensor) -> Tensor:
    return _without_nan(keys).argsort(descending=True, stable=True)


def _steps(call: MoeRoute[Array], steps: Steps) -> None:
    steps.launch(
        MOE_ROUTE, {}, logits=call.logits, bias=call.bias, weights=call.weights, ids=call.ids,
        sigmoid=call.score == "sigmoid", renormalize=call.renormalize, groups=call.groups, top_groups=call.top_groups,
        scale=call.scale,
    )  # fmt: skip


_OPERATOR = Operator("moe_route", MoeRoute, check=_check, reference=_reference, steps=_steps)
