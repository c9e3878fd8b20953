"""From logits to tokens."""

from collections.abc import Iterator
from typing import Generic, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from neve.ops.sampling.filters import FILTER_NAMES, Filters, check_filters, check_logits, filters_of
from neve.ops.sampling.random import RANDOM_NAMES, SAMPLING, Random, Randomness, check_randomness, randomness_of
from neve.ops.sampling.reference import Filtered
from neve.ops.sampling.steps import launch_sample
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import INDICES, Outputs, check_axes, check_dtype, index_output
from neve.runtime.operator import Operator
from neve.runtime.ranges import Range
from neve.runtime.records import A, Output, Rows, Strided, StridedOutput
from neve.runtime.steps import Steps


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
    rows: Tensor | None
    from_probs: bool
    keep_ties: bool
    allowed: Tensor | None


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
    rows: Tensor | None = None,
    from_probs: bool = False,
    keep_ties: bool = False,
    allowed: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draws a token for each row, from the distribution that `sampling_probs` gives.

    Args:
        logits: `[rows, vocabulary]`.
        temperature: divides the logits; 0 is greedy. It and each filter is a number, or one for each row.
        top_k: keeps so many of the likeliest tokens.
        top_p: keeps each token that has less than this of the probability before it.
        min_p: keeps the tokens that are at least this many times as likely as the likeliest.
        order: of the filters: "top_k_first", "min_p_first" or "joint".
        seed, position: a seed for each row, and a number that tells its draws apart: one for all rows or one for each.
            The result then depends on these two and on its own row alone.
        generator: without seeds, in place of torch's default one.
        return_logprob: also return the log of the probability with which each token was drawn.
        out: where to write the ids, in int32 or int64.
        rows: `[results]`: draw once from each of these rows. The temperature and `allowed` then go with the rows of
            `logits`, and all else with the results. An index out of range gives what a row of NaN does.
        from_probs: the rows are probabilities, which need not add up to 1. Those below 2^-126 count as masked.
        keep_ties: a filter keeps all the ties of the last token that it keeps. Otherwise the lower ids win.
        allowed: a grammar's mask, int32 `[rows, ceil(vocabulary / 32)]`. Token v counts as masked unless bit `v % 32`
            of word `v // 32` is set.

    Returns:
        The ids, in int64, or those and their float32 log-probabilities.

    Raises:
        ValueError, TypeError: for a setting out of range, a tensor of the wrong shape, or a seed without a position.
        UnsupportedError: on a GPU, for float64, for probabilities that are not float32, or over 2^23 tokens.
    """
    filters = filters_of(logits, temperature, top_k, top_p, min_p, order, from_probs, keep_ties, allowed)
    random = randomness_of(logits, temperature, seed, position, generator)
    ids, logprobs = _OPERATOR(Sample(filters, random, logits, rows, return_logprob, out))
    return (ids, logprobs) if return_logprob else ids


class Sample(NamedTuple, Generic[A]):
    filters: Filters[A]
    random: Randomness[A]
    logits: Rows[A]
    rows: Strided[A] | None
    return_logprob: bool
    out: StridedOutput[A]
    logprobs: Output[A] = None


def _check(call: Sample[Array], on_gpu: bool) -> Outputs:
    check_logits(call.logits, call.filters.from_probs, on_gpu, "rows")
    if call.rows is not None:
        check_dtype(call.rows, INDICES)
        check_axes(call.rows, "results")
    results = (call.logits if call.rows is None else call.rows).shape[0]
    check_filters(call.filters, call.logits, results, on_gpu)
    check_randomness(call.random, results)
    outputs = {"out": index_output(call.out, [results])}
    if call.return_logprob:
        outputs["logprobs"] = Allocation([results], "float32")
    return outputs


def _reference(call: Sample[Tensor]) -> None:
    logits, filters = call.logits, call.filters
    if call.rows is not None:
        # A row out of range is one more, of NaN.
        rows = call.rows.where((call.rows >= 0) & (call.rows < len(logits)), len(logits))
        if filters.temperature is not None:
            filters = filters._replace(temperature=F.pad(filters.temperature.expand(len(logits)), (0, 1))[rows])
        if filters.allowed is not None:
            filters = filters._replace(allowed=F.pad(filters.allowed, (0, 0, 0, 1))[rows])
        logits = F.pad(logits, (0, 0, 0, 1), value=torch.nan)[rows]
    filtered = Filtered(logits, filters)
    ids = filtered.draw(Random.of_requests(len(logits), 1, call.random, SAMPLING))
    call.out.copy_(ids)
    if call.logprobs is not None:
        call.logprobs.copy_(filtered.probabilities().gather(-1, ids[:, None])[:, 0].log())


def _steps(call: Sample[Array], steps: Steps) -> None:
    launch_sample(
        call.logits, call.filters, steps, call.random, rows=call.rows, ids=call.out, logprobs=call.logprobs,
        describes=call.return_logprob,
    )  # fmt: skip


def _ranges(call: Sample[Tensor]) -> Iterator[Range]:
    yield Range("rows", call.rows, 0, len(call.logits) - 1)


_OPERATOR = Operator(
    "sample",
    Sample,
    check=_check,
    reference=_reference,
    steps=_steps,
    names=FILTER_NAMES | RANDOM_NAMES,
    ranges=_ranges,
)
