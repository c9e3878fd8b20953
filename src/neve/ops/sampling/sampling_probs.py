"""From logits to the distribution that the filters leave."""

from typing import Any

import torch
from torch import Tensor

from neve.ops.sampling import rules
from neve.ops.sampling.launch import find_sampler, new_choices, split_filters
from neve.ops.sampling.reference import Filtered, per_row
from neve.runtime.operator import Function, Operator


def sampling_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    order: str = "top_k_first",
    out: Tensor | None = None,
) -> Tensor:
    """The float32 probabilities with which `sample` draws each token. Without filters, a softmax."""
    return run_distribution(logits, False, False, temperature, top_k, top_p, min_p, order, out)


def run_distribution(
    logits: Tensor, probs: bool, masks: bool, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None,
    min_p: Any = None, order: str = "top_k_first", out: Tensor | None = None, keeps_ties: bool = False,
) -> Tensor:  # fmt: skip
    filters, constants = split_filters(temperature, top_k, top_p, min_p)
    result: Tensor = _OPERATOR.run([logits, *filters, out], (probs, keeps_ties, masks, *constants, order))[-1]
    return result


def _reference(logits: Tensor, *arguments: Any) -> None:
    filters, out, constants, (order, _, *rules_of_order, masks) = (
        arguments[:4],
        arguments[4],
        arguments[5:9],
        arguments[9:],
    )
    filtered = Filtered(logits, per_row(filters, constants, len(logits)), order, *rules_of_order)
    if masks:
        out.copy_(logits.where(filtered.kept, -torch.inf).where(filtered.valid[:, None], torch.nan))
    else:
        out.copy_(filtered.probabilities())


def _find(logits: Tensor, *arguments: Any) -> Function:
    sampler = find_sampler(logits, *arguments[-3:-1])

    def launch(logits: Tensor, *arguments: Any) -> None:
        inputs, (out, *constants, _, _, masks) = (None, *arguments[:4], None, None, None), arguments[4:]
        sampler(logits, inputs, constants, distribution=out, choices=new_choices(logits), masks=masks)

    return launch


_OPERATOR = Operator(
    "sampling_probs",
    inputs=("logits", *rules.FILTERS),
    outputs=("out",),
    required=("logits",),
    strided=rules.FILTERS,
    constants=f"{rules.FILTER_CONSTANTS}, bool keeps_ties, bool masks",
    plan=rules.plan_distribution,
    reference=_reference,
    find=_find,
)
