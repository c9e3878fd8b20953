"""Inputs for the sampling suites, and neve's and its peers' calls on them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import neve
from neve.bench.sampling_cases import SamplingCase
from neve.bench.timing import Call, compiled_for

_HISTORY, _PROMPT = 2048, 1536


@dataclass(frozen=True)
class Inputs:
    case: SamplingCase
    logits: Tensor


def draw_inputs(case: SamplingCase) -> Inputs:
    logits = torch.randn(case.batch, case.vocabulary, device="cuda") * case.spread
    return Inputs(case, logits.to(getattr(torch, case.dtype)))


def neve_call(inputs: Inputs) -> Call:
    logits, operator, options = inputs.logits, inputs.case.operator, inputs.case.options
    if operator == "top_logprobs":
        return lambda: neve.top_logprobs(logits, options["n"])[0]
    if operator != "penalize_":
        return lambda: getattr(neve, operator)(logits, **options)
    tokens = _draw_history(logits)
    lens, prompt_lens = (tokens.new_full([len(tokens)], length) for length in (_HISTORY, _PROMPT))

    def penalize() -> Tensor:
        neve.penalize_(logits, tokens, lens, prompt_lens=prompt_lens, **options)
        return logits

    return penalize


def _draw_history(logits: Tensor) -> Tensor:
    return torch.randint(logits.shape[1], (len(logits), _HISTORY), device=logits.device)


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


def flashinfer_fused_call(inputs: Inputs) -> Call:
    """Its cluster kernel for top-k and top-p together, which starts from probabilities."""
    from flashinfer import cake_sampling, sampling

    logits, options = inputs.logits, inputs.case.options
    return lambda: cake_sampling.top_k_top_p_sampling_from_probs(sampling.softmax(logits), **options)


def torch_call(inputs: Inputs) -> Call:
    logits, options = inputs.logits, inputs.case.options
    if inputs.case.operator == "top_logprobs":
        return lambda: logits.log_softmax(-1).topk(options["n"]).values
    tokens, penalize = _draw_history(logits), compiled_for(inputs.case.name, penalize_by_torch)
    return lambda: penalize(logits, tokens, **options)


def penalize_by_torch(logits: Tensor, tokens: Tensor, repetition: float, frequency: float, presence: float) -> Tensor:
    """With a table of counts for the whole vocabulary, as engines do it."""
    empty, ones = torch.zeros_like(logits, dtype=torch.int32), torch.ones_like(tokens, dtype=torch.int32)
    in_prompt, counts = (empty.scatter_add(1, own, ones) for own in (tokens[:, :_PROMPT], tokens[:, _PROMPT:]))
    factors = torch.where(in_prompt + counts > 0, repetition, 1.0)
    scaled = torch.where(logits > 0, logits / factors, logits * factors)
    return logits.copy_(scaled - frequency * counts - presence * (counts > 0))
