"""From a router's logits to each token's experts."""

import torch
from torch import Tensor

from neve.ops.moe import rules
from neve.ops.moe.kernels import MOE_ROUTE
from neve.runtime.launch import only_variant
from neve.runtime.operator import Operator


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
) -> tuple[Tensor, Tensor]:
    """The float32 weights and int32 ids, both `[tokens, top_k]`, of each token's best experts, the best first.

    Args:
        logits: `[tokens, experts]`.
        score: "softmax" over all experts, or "sigmoid".
        renormalize: make the chosen weights add up to 1. With "softmax" that is a softmax after the top-k.
        bias: `[experts]`, added to the scores for the choice, but not to the weights.
        groups, top_groups: choose only from the best of so many runs of experts. A group counts by its best expert,
            or with a bias by the sum of its best two.
        scale: multiplies the weights last.
    """
    *_, weights, ids = ROUTE.run([logits, bias, None, None], (top_k, score, renormalize, groups, top_groups, scale))
    return weights, ids


def _reference(
    logits: Tensor, bias: Tensor | None, weights: Tensor, ids: Tensor, sigmoid: bool, renormalize: bool, groups: int,
    top_groups: int, scale: float,
) -> None:  # fmt: skip
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
    scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
    keys = logits if bias is None else scores + bias
    ranked = _best_first(keys)
    if top_groups < groups:
        size = keys.shape[-1] // groups
        members = _without_nan(keys).unflatten(-1, (groups, size))
        of_groups = members.topk(1 if bias is None else min(2, size)).values.sum(-1)
        dropped = _best_first(of_groups).argsort() >= top_groups
        ranked = ranked.gather(1, dropped.gather(1, ranked // size).argsort(stable=True))
    ids.copy_(ranked[:, : ids.shape[1]])
    chosen = scores.gather(1, ids.long())
    weights.copy_((chosen / (chosen.sum(-1, keepdim=True) + 1e-20) if renormalize else chosen) * scale)


def _without_nan(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys.isnan(), -torch.inf)


def _best_first(keys: Tensor) -> Tensor:
    return _without_nan(keys).argsort(descending=True, stable=True)


ROUTE = Operator(
    "moe_route",
    inputs=("logits", "bias"),
    outputs=("weights", "ids"),
    required=("logits",),
    strided=("bias",),
    constants="bool sigmoid, bool renormalize, int groups, int top_groups, float scale",
    plan=rules.plan_route,
    reference=_reference,
    find=only_variant(MOE_ROUTE),
)
