"""Inputs for the sampling suites, and neve's and FlashInfer's calls on them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import neve
from neve.bench.sampling_cases import SamplingCase
from neve.bench.timing import Call


@dataclass(frozen=True)
class Inputs:
    case: SamplingCase
    logits: Tensor


def draw_inputs(case: SamplingCase) -> Inputs:
    logits = torch.randn(case.batch, case.vocabulary, device="cuda") * case.spread
    return Inputs(case, logits.to(getattr(torch, case.dtype)))


def neve_call(inputs: Inputs) -> Call:
    return lambda: getattr(neve, inputs.case.operator)(inputs.logits, **inputs.case.options)


def comparable(inputs: Inputs, result: Tensor) -> Tensor:
    """Libraries draw other tokens, so of these only whether the filters keep them, or one that ties with them."""
    if inputs.case.operator != "sample":
        return result
    kept = neve.sampling_probs(inputs.logits, **inputs.case.options) > 0
    return inputs.logits.gather(1, result[:, None].long())[:, 0] >= inputs.logits.where(kept, torch.inf).amin(1)


def flashinfer_call(inputs: Inputs) -> Call:
    from flashinfer import sampling

    logits, options = inputs.logits, inputs.case.options
    if "top_k" in options:
        return lambda: sampling.top_k_top_p_sampling_from_logits(logits, **options)
    if inputs.case.operator == "sample":
        from_probs: Any = getattr(sampling, "_".join([*options, "sampling_from_probs"]))
    else:
        from_probs = sampling.top_p_renorm_probs if options else lambda probs: probs
    return lambda: from_probs(sampling.softmax(logits), **options)
