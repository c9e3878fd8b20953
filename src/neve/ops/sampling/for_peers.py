"""The forms of sampling that only the peers' interfaces need. Options are those of `sample`.

Probabilities need not add up to 1. Those below 2^-126 count as masked. A filter keeps all the ties of the last
token that it keeps.
"""

from typing import Any

from torch import Tensor

from neve.ops.sampling.sample import run_sample
from neve.ops.sampling.sampling_probs import run_distribution


def sample_rows(x: Tensor, rows: Tensor | None = None, *, probs: bool, **options: Any) -> Any:
    """Draws once for each of `rows`, from that row of x. All options but the temperature go by result.

    An index out of range gives what a row of NaN does.
    """
    if probs and "temperature" in options:
        raise ValueError("temperature is for logits, not for probabilities")
    ids, logprobs = run_sample(x, rows, probs, keeps_ties=True, **options)
    return ids if logprobs is None else (ids, logprobs)


def renormalize(
    probs: Tensor, *, top_k: Any = None, top_p: Any = None, min_p: Any = None, order: str = "top_k_first"
) -> Tensor:
    return run_distribution(probs, True, False, 1.0, top_k, top_p, min_p, order, keeps_ties=True)


def mask_logits(logits: Tensor, **filters: Any) -> Tensor:
    """The logits, with -inf for those that the filters drop."""
    return run_distribution(logits, False, True, keeps_ties=True, **filters)
