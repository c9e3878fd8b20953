"""From logits to tokens."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.sampling import rules
from neve.ops.sampling.launch import draw_key, find_sampler, split_filters
from neve.ops.sampling.random import SAMPLING, Random
from neve.ops.sampling.reference import Filtered, per_row
from neve.runtime.operator import Function, Operator


class Options(TypedDict, total=False):
    temperature: float | Tensor
    top_k: int | Tensor | None
    top_p: float | Tensor | None
    min_p: float | Tensor | None
    order: str
    seed: Tensor | None
    position: int | Tensor | None
    generator: torch.Generator | None
    out: Tensor | None


@overload
def sample(logits: Tensor, *, return_logprob: Literal[False] = False, **options: Unpack[Options]) -> Tensor: ...
@overload
def sample(logits: Tensor, *, return_logprob: Literal[True], **options: Unpack[Options]) -> tuple[Tensor, Tensor]: ...
def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    order: str = "top_k_first",
    seed: Tensor | None = None,
    position: int | Tensor | None = None,
    generator: torch.Generator | None = None,
    return_logprob: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draws a token for each row of `logits` `[rows, vocabulary]`, from the distribution that `sampling_probs` gives.

    Args:
        temperature, top_k, top_p, min_p: each a number or one for each row. A temperature of 0 is greedy.
        order: of the filters: "top_k_first", "min_p_first" or "joint".
        seed, position: one for each row. A token then depends on these two and on its own row alone.
        generator: without seeds, in place of torch's default one.
        return_logprob: also return the log of the probability with which each token was drawn.
    """
    ids, logprobs = run_sample(
        logits, None, False, temperature, top_k, top_p, min_p, order, seed, position, generator, return_logprob, out
    )
    return (ids, logprobs) if return_logprob else ids


def run_sample(
    logits: Tensor, rows: Tensor | None, probs: bool, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None,
    min_p: Any = None, order: str = "top_k_first", seed: Tensor | None = None, position: Any = None,
    generator: torch.Generator | None = None, return_logprob: bool = False, out: Tensor | None = None,
    keeps_ties: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    filters, constants = split_filters(temperature, top_k, top_p, min_p)
    (positions,), (position,) = split_filters(position)
    given = [logits, rows, *filters, seed, positions, draw_key(logits, temperature, seed, generator), out, None]
    *_, ids, logprobs = _OPERATOR.run(given, (probs, keeps_ties, bool(return_logprob), position, *constants, order))
    return ids, logprobs


def _reference(logits: Tensor, rows: Tensor | None, *arguments: Any) -> None:
    temperature, *filters, seed, position, key, out, logprobs = arguments[:9]
    temperature_constant, *constants, order, position_constant, probs, keeps_ties = arguments[9:]
    if rows is not None:
        # A row out of range is one more, of NaN.
        rows = rows.where((rows >= 0) & (rows < len(logits)), len(logits))
        temperature = None if temperature is None else F.pad(temperature.expand(len(logits)), (0, 1))[rows]
        logits = F.pad(logits, (0, 0, 0, 1), value=torch.nan)[rows]
    settings = per_row((temperature, *filters), (temperature_constant, *constants), len(logits))
    filtered = Filtered(logits, settings, order, probs, keeps_ties)
    ids = filtered.draw(
        Random.of_requests(len(logits), 1, (seed, position_constant if position is None else position, key), SAMPLING)
    )
    out.copy_(ids)
    if logprobs is not None:
        logprobs.copy_(filtered.probabilities().gather(-1, ids[:, None])[:, 0].log())


def _find(logits: Tensor, *arguments: Any) -> Function:
    sampler = find_sampler(logits, *arguments[-2:])

    def launch(logits: Tensor, *arguments: Any) -> None:
        ids, logprobs = arguments[8:10]
        sampler(logits, arguments[:8], arguments[10:-2], ids=ids, logprobs=logprobs, describes=logprobs is not None)

    return launch


_OPERATOR = Operator(
    "sample",
    inputs=("logits", "rows", *rules.FILTERS, *rules.RANDOMNESS),
    outputs=("out", "logprobs"),
    required=("logits",),
    strided=("rows", *rules.FILTERS, *rules.RANDOMNESS, "out"),
    constants=f"{rules.FILTER_CONSTANTS}, bool keeps_ties",
    plan=rules.plan_sample,
    reference=_reference,
    find=_find,
)
