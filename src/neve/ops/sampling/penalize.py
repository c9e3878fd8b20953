"""What a server does to the logits before it samples."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.sampling.filters import check_logits, check_per_row, split
from neve.ops.sampling.kernels import PENALIZE
from neve.runtime.arrays import Array
from neve.runtime.checks import (
    INDICES,
    SMALLEST_NORMAL,
    Outputs,
    as_float,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_shape,
)
from neve.runtime.operator import Operator
from neve.runtime.ranges import PADDING, Range
from neve.runtime.records import A, Strided, Updated
from neve.runtime.steps import Steps

_PENALTIES = ("repetition", "frequency", "presence")
_LONGEST_HISTORY = 2**30 - 1


def penalize_(
    logits: Tensor,
    tokens: Tensor,
    lens: Tensor,
    *,
    prompt_lens: Tensor | None = None,
    repetition: float | Tensor = 1.0,
    frequency: float | Tensor = 0.0,
    presence: float | Tensor = 0.0,
    softcap: float | None = None,
    bias_tokens: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    """Applies a soft cap, a sparse bias, and the repetition, frequency and presence penalties, in that order.

    Args:
        logits: `[rows, vocabulary]`, updated in place and rounded once. One of -inf stays so.
        tokens: `[rows, length]`: each request's prompt, and then its output so far. An id out of range is skipped.
        lens: `[rows]`, how many of its tokens each row has.
        prompt_lens: `[rows]`, how many of those are the prompt's; by default none.
        repetition: divides a positive logit, and multiplies a negative one, of each token in the prompt or the output.
            It and the next two are each a number, or one for each row. A tensor's value that is not positive counts
            as 1.
        frequency: is subtracted for each time that the output has the token.
        presence: is subtracted once if the output has the token.
        softcap: first turns each logit x into `softcap * tanh(x / softcap)`.
        bias_tokens, bias: `[rows, count]`, ids and what is added to their logits. An id out of range is skipped, and
            one that a row repeats takes its last bias.

    Raises:
        ValueError, TypeError: for a setting out of range, or a tensor of the wrong shape.
        UnsupportedError: on a GPU, for float64 or a vocabulary over 2^23.
    """
    _OPERATOR(
        Penalize(
            logits, tokens, lens, prompt_lens, *split(repetition), *split(frequency), *split(presence), softcap,
            bias_tokens, bias,
        )
    )  # fmt: skip


class Penalize(NamedTuple, Generic[A]):
    logits: Updated[A]
    tokens: Strided[A]
    lens: Strided[A]
    prompt_lens: Strided[A] | None
    repetition: Strided[A] | None
    repetition_constant: float | None
    frequency: Strided[A] | None
    frequency_constant: float | None
    presence: Strided[A] | None
    presence_constant: float | None
    softcap: float | None
    bias_tokens: Strided[A] | None
    bias: Strided[A] | None

    def constants(self) -> tuple[float, float, float]:
        """In the order of `_PENALTIES`. One that was not given has the value that turns it off."""
        return self.repetition_constant or 1.0, self.frequency_constant or 0.0, self.presence_constant or 0.0


def _check(call: Penalize[Array], on_gpu: bool) -> Outputs:
    check_logits(call.logits, False, on_gpu, "rows")
    rows = call.logits.shape[0]
    for ids in (call.tokens, call.bias_tokens):
        if ids is not None:
            check_dtype(ids, INDICES)
            check_axes(ids, "rows", "count")
            check_shape(ids, [rows, ids.shape[1]], "a row for each of logits")
            if on_gpu:
                check_served_count(f"the width of {ids.name}", ids.shape[1], _LONGEST_HISTORY)
    for lens in (call.lens, call.prompt_lens):
        if lens is not None:
            check_dtype(lens, INDICES)
            check_shape(lens, [rows], "one for each row of logits")
    for penalty in (call.repetition, call.frequency, call.presence):
        if penalty is not None:
            check_float(penalty, on_gpu)
            check_per_row(penalty, rows)
    for name, positive in (("repetition", call.repetition_constant), ("softcap", call.softcap)):
        if positive is not None:
            as_float(name, positive, low=SMALLEST_NORMAL)
    if (call.bias is None) != (call.bias_tokens is None):
        raise ValueError("bias and bias_tokens must be given together")
    if call.bias is not None and call.bias_tokens is not None:
        check_float(call.bias, on_gpu)
        check_shape(call.bias, call.bias_tokens.shape, "that of bias_tokens")
    return {}


def _reference(call: Penalize[Tensor]) -> None:
    values = call.logits.to(torch.promote_types(call.logits.dtype, torch.float32))
    rows, vocabulary = values.shape
    repetition, frequency, presence = (
        values.new_tensor(constant) if (given := getattr(call, name)) is None else given.to(values.dtype)[:, None]
        for name, constant in zip(_PENALTIES, call.constants(), strict=True)
    )

    def by_token(ids: Tensor, numbers: Tensor, reduction: str) -> Tensor:
        """Ids out of range go to one more column, which is dropped."""
        columns = ids.long().where((ids >= 0) & (ids < vocabulary), vocabulary)
        table = torch.zeros(rows, vocabulary + 1, dtype=torch.int64)
        return table.scatter_reduce(1, columns, numbers.long().expand(ids.shape), reduction)[:, :-1]

    if call.softcap:
        values = (call.softcap * torch.tanh(values / call.softcap)).where(values != -torch.inf, values)
    if call.bias is not None and call.bias_tokens is not None and call.bias.numel() > 0:
        last = by_token(call.bias_tokens, 1 + torch.arange(call.bias.shape[1]), "amax") - 1
        values = values.where(last < 0, values + call.bias.to(values.dtype).gather(1, last.clamp(min=0)))
    places = torch.arange(call.tokens.shape[1])
    exists = places < call.lens[:, None]
    is_output = exists if call.prompt_lens is None else exists & (places >= call.prompt_lens[:, None])
    repeats, counts = (
        (by_token(call.tokens, exists, "sum") > 0) & (repetition > 0),
        by_token(call.tokens, is_output, "sum"),
    )
    values = values.where(~repeats, torch.where(values > 0, values / repetition, values * repetition))
    call.logits.copy_(values.where(counts == 0, values - (frequency * counts + presence)))


def _steps(call: Penalize[Array], steps: Steps) -> None:
    constants = {f"{name}_constant": value for name, value in zip(_PENALTIES, call.constants(), strict=True)}
    arguments = {**call._asdict(), **constants, "softcap": call.softcap or 0.0}
    steps.launch(PENALIZE, {"dtype": call.logits.dtype}, **arguments)


def _ranges(call: Penalize[Tensor]) -> Iterator[Range]:
    length, last_id = call.tokens.shape[1], call.logits.shape[1] - 1
    yield Range("lens", call.lens, 0, length)
    yield Range("prompt_lens", call.prompt_lens, 0, length)
    is_unused = torch.arange(length, device=call.lens.device) >= call.lens[:, None]
    yield Range("tokens", call.tokens.masked_fill(is_unused, PADDING), PADDING, last_id)
    yield Range("bias_tokens", call.bias_tokens, PADDING, last_id)


_OPERATOR = Operator(
    "penalize", Penalize, check=_check, reference=_reference, steps=_steps,
    names={f"{name}_constant": name for name in _PENALTIES}, ranges=_ranges,
)  # fmt: skip
