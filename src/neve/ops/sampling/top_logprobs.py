"""The log-probabilities that a server reports."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, overload

import torch
from torch import Tensor

from neve.ops.sampling.filters import check_logits
from neve.ops.sampling.kernels import TOP_LOGPROBS
from neve.ops.sampling.steps import new_summaries
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import INDICES, Outputs, check_dtype, check_served_count, check_shape
from neve.runtime.operator import Operator
from neve.runtime.ranges import PADDING, Range
from neve.runtime.records import A, Output, Rows, Strided
from neve.runtime.steps import Steps

MOST_TOKENS = 512
"""A thread ranks each."""


@overload
def top_logprobs(logits: Tensor, n: int, *, tokens: None = None) -> tuple[Tensor, Tensor]: ...
@overload
def top_logprobs(logits: Tensor, n: int, *, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]: ...
def top_logprobs(logits: Tensor, n: int, *, tokens: Tensor | None = None) -> tuple[Tensor, ...]:
    """`logits.log_softmax(-1).topk(n)` in one read of the logits, with no temperature and no filter.

    Args:
        logits: `[rows, vocabulary]`.
        n: how many of the likeliest tokens to return. It may be 0.
        tokens: `[rows]` or `[rows, count]`, such as those that were drawn. One out of range has the value -inf.

    Returns:
        The float32 log-probabilities and the int64 ids, both `[rows, n]` with the likeliest first, and of equals the
        lower id; and with `tokens` their log-probabilities. A place for which only masked tokens are left has -inf and
        the id -1. A row that holds NaN, or only -inf, gives NaN and -1.

    Raises:
        ValueError, TypeError: if n exceeds the vocabulary, or `tokens` does not fit the rows.
        UnsupportedError: on a GPU, for float64, an n over 512, or over 2^23 tokens.
    """
    logprobs, ids, token_logprobs = _OPERATOR(TopLogprobs(logits, n, tokens))
    return (logprobs, ids) if tokens is None else (logprobs, ids, token_logprobs)


class TopLogprobs(NamedTuple, Generic[A]):
    logits: Rows[A]
    n: int
    tokens: Strided[A] | None
    logprobs: Output[A] = None
    ids: Output[A] = None
    token_logprobs: Output[A] = None


def _check(call: TopLogprobs[Array], on_gpu: bool) -> Outputs:
    check_logits(call.logits, False, on_gpu, "rows")
    (rows, vocabulary), dtype = call.logits.shape, "float64" if call.logits.dtype == "float64" else "float32"
    if not 0 <= call.n <= vocabulary:
        raise ValueError(f"n must be from 0 to the vocabulary of logits, {vocabulary}, not {call.n}")
    if on_gpu:
        check_served_count("n", call.n, MOST_TOKENS)
    outputs = {"logprobs": Allocation((rows, call.n), dtype), "ids": Allocation((rows, call.n), "int64")}
    if (tokens := call.tokens) is not None:
        check_dtype(tokens, INDICES)
        check_shape(tokens, [rows, *tokens.shape[1:2]], "one token, or a row of them, for each row of logits")
        if on_gpu:
            check_served_count("the size of tokens", tokens.size)
        outputs["token_logprobs"] = Allocation(tokens.shape, dtype)
    return outputs


def _reference(call: TopLogprobs[Tensor]) -> None:
    # A logit of +inf counts as the largest finite one, as in `sample`.
    logits = call.logits.double().clamp(max=torch.finfo(call.logprobs.dtype).max)
    shifted = logits - logits.amax(-1, keepdim=True)
    logprobs = shifted - shifted.exp().sum(-1, keepdim=True).log()
    values, ids = (x[:, : call.n] for x in logits.sort(descending=True, stable=True))
    call.logprobs.copy_(logprobs.gather(1, ids))
    call.ids.copy_(ids.masked_fill((values == -torch.inf) | call.logprobs.isnan(), -1))
    if call.tokens is not None:
        tokens = (call.tokens if call.tokens.dim() == 2 else call.tokens[:, None]).long()
        inside = tokens.clamp(0, logits.shape[1] - 1)
        named = logprobs.gather(1, inside) - torch.where(inside == tokens, 0, torch.inf)
        call.token_logprobs.copy_(named.view(call.tokens.shape))


def _steps(call: TopLogprobs[Array], steps: Steps) -> None:
    tokens = steps.with_axis(call.tokens, 1) if call.tokens and call.tokens.ndim == 1 else call.tokens
    steps.launch(
        TOP_LOGPROBS, {"dtype": call.logits.dtype, "probs": 0}, logits=call.logits, tokens=tokens,
        logprobs=call.logprobs, ids=call.ids, token_logprobs=call.token_logprobs,
        summaries=new_summaries(call.logits, steps),
    )  # fmt: skip


def _ranges(call: TopLogprobs[Tensor]) -> Iterator[Range]:
    yield Range("tokens", call.tokens, PADDING, call.logits.shape[1] - 1)


_OPERATOR = Operator("top_logprobs", TopLogprobs, check=_check, reference=_reference, steps=_steps, ranges=_ranges)
