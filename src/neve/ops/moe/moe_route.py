"""From a router's logits to each token's experts."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.moe.choices import MOST_EXPERTS, MOST_SLOTS, local_experts
from neve.ops.moe.kernels import MOE_ROUTE
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import (
    INDICES,
    Outputs,
    as_choice,
    as_positive,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_shape,
)
from neve.runtime.operator import Operator
from neve.runtime.ranges import PADDING, Range
from neve.runtime.records import A, Output, Rows, Strided
from neve.runtime.steps import Steps

# A warp routes a token, with a lane for each of its choices and for each group.
_LANES = 32
# In the order of `Score` in moe_route.cu, which a test compares.
SCORES = ("softmax", "sigmoid", "sqrt_softplus")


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
    chosen: Tensor | None = None,
    shared: int = 0,
    shared_gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's top-k experts.

    Args:
        logits: `[tokens, experts]`.
        top_k: how many to choose.
        score: "softmax" over all experts, "sigmoid", or "sqrt_softplus".
        renormalize: make the chosen weights add up to 1. With "softmax" that is a softmax after the top-k.
        bias: `[experts]`, added to the scores for the choice, but not to the weights.
        groups, top_groups: choose only from the best of so many runs of experts. A group counts by its best expert,
            or with a bias by the sum of its best two.
        scale: multiplies the weights last.
        out: where to write the weights and the ids.
        chosen: `[tokens, top_k]`, the ids if they are known already, so that only their weights are found. One out of
            range becomes -1, with the weight 0.
        shared: append so many shared experts, whose ids follow the last of `logits`. Each has the weight 1.
        shared_gate: `[tokens, shared]`; the shared experts' weights are then the sigmoids of these.

    Returns:
        The float32 weights and the int32 ids, both `[tokens, top_k + shared]` with the best first.

    Raises:
        ValueError, TypeError: if the groups do not divide the experts, or leave fewer than `top_k`.
        UnsupportedError: on a GPU, for more than 1,024 experts, or `top_k + shared` or `groups` over 32.
    """
    weights, ids = (None, None) if out is None else out
    call = MoeRoute(
        logits, bias, top_k, score, renormalize, groups, top_groups, scale, weights, ids, chosen, shared, shared_gate
    )
    weights, ids = _OPERATOR(call)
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
    chosen: Strided[A] | None
    shared: int
    shared_gate: Strided[A] | None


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
    if call.chosen is not None:
        check_dtype(call.chosen, INDICES)
        check_shape(call.chosen, [tokens, top_k], "top_k for each row of logits")
    if call.shared < 0:
        raise ValueError(f"shared must be at least 0, not {call.shared}")
    if call.shared_gate is not None:
        check_float(call.shared_gate, on_gpu)
        check_shape(call.shared_gate, [tokens, call.shared], "one for each token and shared expert")
    if on_gpu:
        check_served_count("the number of tokens in logits", tokens, MOST_SLOTS)
        check_served_count("the number of experts in logits", experts, MOST_EXPERTS)
        check_served_count("top_k plus shared" if call.shared else "top_k", top_k + call.shared, _LANES)
        check_served_count("groups", groups, _LANES)
    as_choice("score", call.score, SCORES)
    shape = tokens, top_k + call.shared
    return {"weights": Allocation(shape, "float32"), "ids": Allocation(shape, "int32")}


def _reference(call: MoeRoute[Tensor]) -> None:
    logits = call.logits.to(torch.promote_types(call.logits.dtype, torch.float32)).contiguous()
    if call.score == "sqrt_softplus":
        scores = F.softplus(logits).sqrt()
    else:
        scores = logits.sigmoid() if call.score == "sigmoid" else logits.softmax(-1)
    experts, routed = logits.shape[1], slice(call.top_k)
    if call.chosen is None:
        ids = _choose(call, logits if call.bias is None else scores + call.bias)
    else:
        ids = local_experts(call.chosen, None, experts)
    weights = scores.gather(1, ids.clamp(min=0)).masked_fill(ids < 0, 0)
    if call.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    call.ids[:, routed], call.weights[:, routed] = ids, weights * call.scale
    call.ids[:, call.top_k :] = torch.arange(experts, experts + call.shared)
    call.weights[:, call.top_k :] = 1 if call.shared_gate is None else call.shared_gate.to(logits.dtype).sigmoid()


def _choose(call: MoeRoute[Tensor], keys: Tensor) -> Tensor:
    ranked = _best_first(keys)
    if call.top_groups < call.groups:
        size = keys.shape[-1] // call.groups
        members = _without_nan(keys).unflatten(-1, (call.groups, size))
        of_groups = members.topk(1 if call.bias is None else min(2, size)).values.sum(-1)
        dropped = _best_first(of_groups).argsort() >= call.top_groups
        ranked = ranked.gather(1, dropped.gather(1, ranked // size).argsort(stable=True))
    return ranked[:, : call.top_k]


def _without_nan(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys.isnan(), -torch.inf)


def _best_first(keys: Tensor) -> Tensor:
    return _without_nan(keys).argsort(descending=True, stable=True)


def _steps(call: MoeRoute[Array], steps: Steps) -> None:
    steps.launch(
        MOE_ROUTE, {}, logits=call.logits, bias=call.bias, chosen=call.chosen, shared_gate=call.shared_gate,
        weights=call.weights, ids=call.ids, top_k=call.top_k, score=SCORES.index(call.score),
        renormalize=call.renormalize, groups=call.groups, top_groups=call.top_groups, scale=call.scale,
    )  # fmt: skip


def _ranges(call: MoeRoute[Tensor]) -> Iterator[Range]:
    yield Range("chosen", call.chosen, PADDING, call.logits.shape[1] - 1)


_OPERATOR = Operator("moe_route", MoeRoute, check=_check, reference=_reference, steps=_steps, ranges=_ranges)
