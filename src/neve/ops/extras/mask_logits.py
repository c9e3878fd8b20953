"""Masks the logits that sampling's filters drop."""

import torch
from torch import Tensor

from neve.ops.sampling.filters import FILTER_NAMES, ORDERS, filters_of
from neve.ops.sampling.reference import Filtered
from neve.ops.sampling.sampling_probs import Distribution, check_distribution
from neve.ops.sampling.steps import launch_sample, new_choices
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.steps import Steps


def mask_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    order: str = ORDERS[0],
) -> Tensor:
    """The logits, with -inf for those that the filters drop. A filter keeps all the ties of its last token."""
    filters = filters_of(logits, temperature, top_k, top_p, min_p, order, from_probs=False, keep_ties=True)
    result: Tensor = _OPERATOR(Distribution(filters, logits))[0]
    return result


def _check(call: Distribution[Array], on_gpu: bool) -> Outputs:
    check_distribution(call, on_gpu)
    return {"out": Allocation(call.logits.shape, call.logits.dtype)}


def _reference(call: Distribution[Tensor]) -> None:
    filtered = Filtered(call.logits, call.filters)
    call.out.copy_(call.logits.where(filtered.kept, -torch.inf).where(filtered.valid[:, None], torch.nan))


def _steps(call: Distribution[Array], steps: Steps) -> None:
    choices = new_choices(call.logits, call.filters, steps)
    launch_sample(call.logits, call.filters, steps, distribution=call.out, choices=choices, masks=True)


_OPERATOR = Operator("mask_logits", Distribution, check=_check, reference=_reference, steps=_steps, names=FILTER_NAMES)
