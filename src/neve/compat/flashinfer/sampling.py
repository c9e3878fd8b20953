"""`flashinfer.sampling`. Draws are always deterministic."""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.refusals import screen
from neve.ops.extras.mask_logits import mask_logits
from neve.ops.sampling.random import philox
from neve.runtime.checks import as_choice

Seed = int | Tensor | None


def softmax(
    logits: Tensor,
    temperature: float | Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    probs = neve.sampling_probs(logits, temperature=1.0 if temperature is None else temperature)
    return probs.to(out_dtype or probs.dtype) if out is None else out.copy_(probs)


def top_k_renorm_probs(probs: Tensor, top_k: int | Tensor, is_deterministic: bool = False) -> Tensor:
    return neve.sampling_probs(probs.float(), top_k=top_k, from_probs=True, keep_ties=True).to(probs.dtype)


def top_p_renorm_probs(probs: Tensor, top_p: float | Tensor, is_deterministic: bool = False) -> Tensor:
    return neve.sampling_probs(probs.float(), top_p=_fraction(top_p), from_probs=True, keep_ties=True)


def top_k_mask_logits(logits: Tensor, top_k: int | Tensor) -> Tensor:
    return mask_logits(logits, top_k=top_k)


def sampling_from_probs(probs: Tensor, *rest: Any, **options: Any) -> Any:
    return _draw(probs, True, {}, *rest, **options)


def sampling_from_logits(logits: Tensor, *rest: Any, **options: Any) -> Any:
    return _draw(logits, False, {}, *rest, **options)


def top_k_sampling_from_probs(probs: Tensor, top_k: int | Tensor, *rest: Any, **options: Any) -> Any:
    return _draw(probs, True, {"top_k": top_k}, *rest, **options)


def top_p_sampling_from_probs(probs: Tensor, top_p: float | Tensor, *rest: Any, **options: Any) -> Any:
    return _draw(probs, True, {"top_p": _fraction(top_p)}, *rest, **options)


def min_p_sampling_from_probs(probs: Tensor, min_p: float | Tensor, *rest: Any, **options: Any) -> Any:
    return _draw(probs, True, {"min_p": _fraction(min_p)}, *rest, **options)


def top_k_top_p_sampling_from_probs(
    probs: Tensor, top_k: int | Tensor, top_p: float | Tensor, indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first", *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    return _draw(probs, True, _both(top_k, top_p, filter_apply_order), indices, *rest, **options)


def top_k_top_p_sampling_from_logits(
    logits: Tensor, top_k: int | Tensor, top_p: float | Tensor, indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first", *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    return _draw(logits, False, _both(top_k, top_p, filter_apply_order), indices, *rest, **options)


def _both(top_k: int | Tensor, top_p: float | Tensor, order: str) -> dict[str, Any]:
    order = as_choice("filter_apply_order", order, ("top_k_first", "joint"))
    return {"top_k": top_k, "top_p": _fraction(top_p), "order": order}


def _fraction(limit: float | Tensor) -> float | Tensor:
    """FlashInfer takes a tensor of any dtype."""
    return limit.float() if isinstance(limit, Tensor) else limit


def _draw(
    x: Tensor, probs: bool, filters: dict[str, Any], indices: Tensor | None = None, deterministic: bool = True,
    generator: torch.Generator | None = None, check_nan: bool = False, seed: Seed = None, offset: Seed = None,
    return_valid: bool = False, **others: Any,
) -> Any:  # fmt: skip
    screen(others, unused=(), switches=("batch_invariant", "return_logprob", "return_kept_logprob"))
    if check_nan and x.isnan().any():
        raise ValueError(f"{'probs' if probs else 'logits'} contains NaN")
    if indices is None:
        out = x.new_empty(len(x), dtype=torch.int32)
    else:
        out = indices.new_empty(indices.shape)
        for name, values in filters.items():
            if isinstance(values, Tensor) and values.shape == x.shape[:1]:  # They go with x's rows.
                filters[name] = values[indices.clamp(0, len(x) - 1)]
    sample: Any = neve.sample
    drawn = sample(
        x.float() if probs else x, rows=indices, from_probs=probs, keep_ties=True, out=out,
        return_logprob=return_valid, **filters, **_randomness(out, generator, seed, offset),
    )  # fmt: skip
    return (out, ~drawn[1].isnan()) if return_valid else out


def _randomness(rows: Tensor, generator: torch.Generator | None, seed: Seed, offset: Seed) -> dict[str, Any]:
    if seed is None:
        if offset is not None:
            raise ValueError("offset counts the draws of a seed, so it needs seed")
        return {"generator": generator}
    # Rows that share a seed must not share their luck, but one with its own seed draws the same anywhere in a batch.
    is_shared = not isinstance(seed, Tensor) or seed.numel() == 1
    positions = torch.arange(len(rows), device=rows.device) * (2**40 if is_shared else 0)
    return {"seed": torch.zeros_like(positions) + _signed(seed), "position": positions + _signed(offset)}


def _signed(number: Seed) -> int | Tensor:
    if isinstance(number, Tensor):
        return number.view(torch.int64) if number.dtype == torch.uint64 else number
    return ((number or 0) + 2**63) % 2**64 - 2**63


def chain_speculative_sampling(
    draft_probs: Tensor, draft_token_ids: Tensor, target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None, maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True, generator: torch.Generator | None = None, seed: Seed = None, offset: Seed = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The tokens; how many drafted ones pass their own test; and how many come before the first that does not."""
    draft_probs, target_probs = draft_probs.float(), target_probs.float()
    randomness = _randomness(draft_token_ids, generator, seed, offset)
    if seed is None:
        coins = torch.rand(draft_token_ids.shape, dtype=torch.float32, device=draft_probs.device, generator=generator)
    else:
        at, steps = randomness["position"][:, None], torch.arange(draft_token_ids.shape[-1], device=draft_probs.device)
        bits = philox((at & 0xFFFFFFFF, at >> 32 & 0xFFFFFFFF, steps, steps + 2**31), randomness["seed"][:, None])[0]
        coins = (bits >> 8).float() / 2**24
    tokens, emitted, _ = neve.verify_draft(
        target_probs, draft_token_ids, draft_probs=draft_probs, from_probs=True, coins=coins, **randomness
    )

    inside = draft_token_ids.long().clamp(0, draft_probs.shape[-1] - 1)
    drafted, target = (probs.gather(-1, inside[..., None])[..., 0] for probs in (draft_probs, target_probs))
    accepted = ((coins * drafted < target) & (inside == draft_token_ids)).sum(-1)
    return (
        tokens.int(),
        _added_to(maybe_output_accepted_token_num, accepted),
        _added_to(maybe_output_emitted_draft_token_num, emitted),
    )


def _added_to(total: Tensor | None, counts: Tensor) -> Tensor:
    return counts.int() if total is None else total.add_(counts)
