"""From logits to the distribution that the filters leave."""

from typing import Generic, NamedTuple

from torch import Tensor

from neve.ops.sampling.filters import FILTER_NAMES, Filters, check_filters, check_logits, filters_of
from neve.ops.sampling.reference import Filtered
from neve.ops.sampling.steps import launch_sample, new_choices
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows
from neve.runtime.steps import Steps


def sampling_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    order: str = "top_k_first",
    out: Tensor | None = None,
    from_probs: bool = False,
    keep_ties: bool = False,
    allowed: Tensor | None = None,
) -> Tensor:
    """The probabilities with which `sample` draws each token. Without filters, a softmax.

    Args:
        logits: `[rows, vocabulary]`.
        temperature: divides the logits; 0 is greedy. It and each filter is a number, or one for each row.
        top_k: keeps so many of the likeliest tokens.
        top_p: keeps each token that has less than this of the probability before it.
        min_p: keeps the tokens that are at least this many times as likely as the likeliest.
        order: of the filters: "top_k_first", "min_p_first" or "joint".
        out: where to write.
        from_probs: the rows are probabilities, which need not add up to 1. Those below 2^-126 count as masked.
        keep_ties: a filter keeps all the ties of the last token that it keeps. Otherwise the lower ids win.
        allowed: a grammar's mask, int32 `[rows, ceil(vocabulary / 32)]`. Token v counts as masked unless bit `v % 32`
            of word `v // 32` is set.

    Returns:
        `[rows, vocabulary]` in float32.

    Raises:
        ValueError, TypeError: for a setting out of range, or a tensor of the wrong shape.
        UnsupportedError: on a GPU, for float64, for probabilities that are not float32, or over 2^23 tokens.
    """
    filters = filters_of(logits, temperature, top_k, top_p, min_p, order, from_probs, keep_ties, allowed)
    result: Tensor = _OPERATOR(Distribution(filters, logits, out))[0]
    return result


class Distribution(NamedTuple, Generic[A]):
    filters: Filters[A]
    logits: Rows[A]
    out: Output[A] = None


def check_distribution(call: Distribution[Array], on_gpu: bool) -> None:
    check_logits(call.logits, call.filters.from_probs, on_gpu, "rows")
    check_filters(call.filters, call.logits, call.logits.shape[0], on_gpu)


def _check(call: Distribution[Array], on_gpu: bool) -> Outputs:
    check_distribution(call, on_gpu)
    return {"out": Allocation(call.logits.shape, "float64" if call.logits.dtype == "float64" else "float32")}


def _reference(call: Distribution[Tensor]) -> None:
    call.out.copy_(Filtered(call.logits, call.filters).probabilities())


def _steps(call: Distribution[Array], steps: Steps) -> None:
    choices = new_choices(call.logits, call.filters, steps)
    launch_sample(call.logits, call.filters, steps, distribution=call.out, choices=choices)


_OPERATOR = Operator(
    "sampling_probs", Distribution, check=_check, reference=_reference, steps=_steps, names=FILTER_NAMES
)
