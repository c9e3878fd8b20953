"""`sgl_kernel.sampling`. The later samplers are FlashInfer's; the early ones take uniform numbers second."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neve.compat.flashinfer import sampling

top_k_renorm_prob = top_k_renorm_probs = sampling.top_k_renorm_probs
top_p_renorm_prob = top_p_renorm_probs = sampling.top_p_renorm_probs


def seeds_from(uniform_samples: Tensor) -> dict[str, Tensor]:
    """The same numbers give the same draws."""
    bits = torch.atleast_2d(uniform_samples).float().view(torch.int32).long()
    return {"seed": bits[0], "offset": bits[-1]}


def _in_both_forms(sampler: Callable[..., Any], *filters: str, with_success: bool) -> Callable[..., Any]:
    later_options = ("filter_apply_order",) * (len(filters) == 2) + ("deterministic", "check_nan")

    def either(probs: Tensor, *arguments: Any, **options: Any) -> Any:
        # Were the first of these the later form's first filter, `indices` or nothing would follow its filters.
        given = [*arguments, *(options[name] for name in ("uniform_samples", *filters) if name in options)]
        extra = given[len(filters)] if len(given) > len(filters) else None
        by_keyword = len(arguments) <= len(filters) < len(given)
        if not (by_keyword or isinstance(extra, (int, float)) or (extra is not None and extra.is_floating_point())):
            return sampler(probs, *arguments, **options)
        options |= dict(zip(("uniform_samples", *filters, *later_options), arguments, strict=False))
        return sampler(probs, **seeds_from(options.pop("uniform_samples")), return_valid=with_success, **options)

    return either


min_p_sampling_from_probs = _in_both_forms(sampling.min_p_sampling_from_probs, "min_p", with_success=False)
top_p_sampling_from_probs = _in_both_forms(sampling.top_p_sampling_from_probs, "top_p", with_success=True)
top_k_top_p_sampling_from_probs = _in_both_forms(
    sampling.top_k_top_p_sampling_from_probs, "top_k", "top_p", with_success=True
)
