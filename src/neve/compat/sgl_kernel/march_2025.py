"""sgl-kernel's calls as they were in March 2025, where the same name took other arguments than it does in 0.3.21.

Every guess at a caller's version is here. The file is frozen: a third generation must not be told apart by guessing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def either_moe_align(later: Callable[..., None]) -> Callable[..., None]:
    """The early form has two scratch tensors, and no id -1."""

    @functools.wraps(later)
    def either(*arguments: Any, **options: Any) -> None:
        scratch = [*arguments[6:], options.get("cumsum_buffer"), options.pop("token_cnts_buffer", None)]
        is_early = sum(isinstance(buffer, Tensor) for buffer in scratch) == 2
        later(*(arguments[:6] if is_early else arguments), **{"lowest_id": 0 if is_early else -1, **options})

    return either


def either_topk_softmax(later: Callable[..., None]) -> Callable[..., None]:
    """The early form has `token_expert_indices` before `gating_output`."""

    def early(
        topk_weights: Tensor, topk_ids: Tensor, token_expert_indices: Tensor, gating_output: Tensor,
        renormalize: bool = False,
    ) -> None:  # fmt: skip
        later(topk_weights, topk_ids, gating_output, renormalize)
        places = torch.arange(topk_ids.numel(), device=topk_ids.device)
        token_expert_indices.copy_(places.view(topk_ids.shape[::-1]).T)

    @functools.wraps(later)
    def either(*arguments: Any, **options: Any) -> None:
        third = arguments[2] if len(arguments) > 2 else options.get("token_expert_indices")
        is_early = isinstance(third, Tensor) and not third.is_floating_point()
        (early if is_early else later)(*arguments, **options)

    return either


def either_tree_sampling(later: Callable[..., None]) -> Callable[..., None]:
    """The early form lacks the ninth argument, the vector `uniform_samples_for_final_sampling`."""

    @functools.wraps(later)
    def either(*arguments: Any, **options: Any) -> None:
        name = "uniform_samples_for_final_sampling"
        if len(arguments) <= 8:
            options.setdefault(name, None)
        elif arguments[8].dim() != 1:
            arguments = (*arguments[:8], options.pop(name, None), *arguments[8:])
        later(*arguments, **options)

    return either


def either_sampler(later: Callable[..., Any], *filters: str) -> Callable[..., Any]:
    """The early form takes uniform numbers second. All but min-p's also return whether each row succeeded."""
    later_options = ["deterministic", "check_nan"]
    if len(filters) == 2:
        later_options.insert(0, "filter_apply_order")

    def either(probs: Tensor, *arguments: Any, **options: Any) -> Any:
        # Were the first of these the later form's first filter, `indices` or nothing would follow its filters.
        given = [*arguments, *(options[name] for name in ("uniform_samples", *filters) if name in options)]
        extra = given[len(filters)] if len(given) > len(filters) else None
        by_keyword = len(arguments) <= len(filters) < len(given)
        if not (by_keyword or isinstance(extra, (int, float)) or (extra is not None and extra.is_floating_point())):
            return later(probs, *arguments, **options)
        options |= dict(zip(("uniform_samples", *filters, *later_options), arguments, strict=False))
        seeds = seeds_from(options.pop("uniform_samples"))
        return later(probs, **seeds, return_valid="min_p" not in filters, **options)

    return either


def seeds_from(uniform_samples: Tensor) -> dict[str, Tensor]:
    """The same numbers give the same draws."""
    bits = torch.atleast_2d(uniform_samples).float().view(torch.int32).long()
    return {"seed": bits[0], "offset": bits[-1]}
