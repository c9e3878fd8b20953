"""Mamba-2's selective scan."""

import math
from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.build.own import HALF
from neve.ops.recurrent.kernels import KEY_DIMS
from neve.ops.recurrent.recurrence import (
    check_gate,
    check_options,
    check_recurrence,
    launch_recurrence,
    may_have_prompts,
)
from neve.ops.recurrent.requests import REQUEST_NAMES, Requests, Snapshots, request_ranges, run_token_by_token
from neve.runtime.arrays import Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.ranges import Range
from neve.runtime.records import A, Hint, Output, Rows, Strided, StridedUpdated
from neve.runtime.steps import Steps


def selective_scan_(
    x: Tensor,
    dt: Tensor,
    a_log: Tensor,
    b: Tensor,
    c: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    d: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    exponentiated: bool = False,
    q_offsets: Tensor | None = None,
    fresh: Tensor | None = None,
    initial_slots: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
    snapshot_interval: int = 64,
    max_q_len: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """For each token, `S = exp(-exp(a_log) * step) * S + step * outer(x, b)`. The result is `S @ c + d * x`.

    Args:
        x: `[tokens, heads, P]`.
        dt: `[tokens, heads]`. The step is `softplus(dt + dt_bias)`.
        a_log, d, dt_bias: `[heads]`.
        b, c: `[tokens, groups, N]`. Head h uses group `h // (heads / groups)`.
        states: the pool, `[slots, heads, P, N]`, in float32 or x's dtype. Either of its last two dimensions may be the
            contiguous one.
        dt_min, dt_max: clamp the step. None or infinity is no limit.
        exponentiated: whether `a_log` holds `A = -exp(a_log)` already, as Mamba's own kernels and the engines keep it.
        slots, q_offsets, fresh, initial_slots, snapshot_slots, snapshot_interval, max_q_len, batch_invariant: as in
            `gated_delta_rule_`.
        out: where to write, shaped like x.

    Returns:
        `[tokens, heads, P]`.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for float64, a P or N that is no multiple of 8, or N over 256.
    """
    requests, snapshots = Requests(slots, q_offsets, fresh, initial_slots), Snapshots(snapshot_slots, snapshot_interval)
    options = dt_min, None if dt_max == math.inf else dt_max, exponentiated, max_q_len, batch_invariant
    call = SelectiveScan(requests, snapshots, x, dt, a_log, b, c, d, dt_bias, states, out, *options)
    result: Tensor = _OPERATOR(call)[0]
    return result


class SelectiveScan(NamedTuple, Generic[A]):
    requests: Requests[A]
    snapshots: Snapshots[A]
    x: Rows[A]
    dt: Strided[A]
    a_log: Strided[A]
    b: Rows[A]
    c: Rows[A]
    d: Strided[A] | None
    dt_bias: Strided[A] | None
    states: StridedUpdated[A]
    out: Output[A]
    dt_min: float
    dt_max: float | None
    exponentiated: bool
    max_q_len: Hint[int] | None
    batch_invariant: bool


def _check(call: SelectiveScan[Array], on_gpu: bool) -> Outputs:
    outputs = check_recurrence(call.requests, call.c, call.b, call.x, call.states, keys_last=True, on_gpu=on_gpu)
    tokens, heads, _ = call.x.shape
    check_gate(call.dt, [tokens, heads], "x's tokens and heads", on_gpu)
    for array in (call.a_log, call.d, call.dt_bias):
        check_gate(array, [heads], "one for each head of x", on_gpu)
    if call.dt_max is not None and call.dt_max < call.dt_min:
        raise ValueError(f"dt_max must be at least dt_min, {call.dt_min}, not {call.dt_max}")
    check_options(call.requests, call.snapshots, call.max_q_len, on_gpu)
    return outputs


def _reference(call: SelectiveScan[Tensor]) -> None:
    dtype = torch.promote_types(call.x.dtype, torch.float32)
    x, dt = (own.to(dtype).contiguous() for own in (call.x, call.dt))
    b, c = (own.to(dtype).repeat_interleave(x.shape[1] // own.shape[1], 1)[:, :, None] for own in (call.b, call.c))
    step = torch.nn.functional.softplus(dt if call.dt_bias is None else dt + call.dt_bias.to(dtype))
    step = step.clamp(call.dt_min, call.dt_max)
    rates = call.a_log.to(dtype) if call.exponentiated else -call.a_log.to(dtype).exp()
    decays, written = (rates * step).exp(), step[..., None] * x
    skipped = torch.zeros_like(x) if call.d is None else call.d.to(dtype)[:, None] * x

    def take(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        state = state.to(dtype).contiguous() * decays[token, :, None, None] + written[token, :, :, None] * b[token]
        return state, (state * c[token]).sum(2) + skipped[token]

    run_token_by_token(call.requests, call.states, call.out, take, call.snapshots)


def _steps(call: SelectiveScan[Array], steps: Steps) -> None:
    width, most = call.b.shape[2], KEY_DIMS[0]
    wants_chunks = call.batch_invariant or may_have_prompts(call.requests, call.x.shape[0], call.max_q_len)
    if width <= most or call.x.dtype not in HALF or not wants_chunks:
        _launch_scan(call, steps)
        return

    # The chunks take no wider state, but a scan's columns are independent and their results add up.
    def with_columns(first: int, count: int) -> SelectiveScan[Array]:
        b, c, states = (
            steps.view(x, (*x.shape[:-1], count), x.strides, first * x.strides[-1])
            for x in (call.b, call.c, call.states)
        )
        return call._replace(b=b, c=c, states=states)

    rest = steps.empty(call.out.shape, call.out.dtype)
    _launch_scan(with_columns(0, most), steps)
    _launch_scan(with_columns(most, width - most)._replace(d=None, out=rest), steps)
    steps.add(call.out, rest)


def _launch_scan(call: SelectiveScan[Array], steps: Steps) -> None:
    launch_recurrence(
        "scan", call.requests, call.snapshots, {"q": call.c, "k": call.b, "v": call.x}, call.out, steps,
        max_q_len=call.max_q_len, batch_invariant=call.batch_invariant, g=call.dt, beta=None, a_log=call.a_log,
        dt_bias=call.dt_bias, skip=call.d, states=call.states, scale=1.0, normalize=False, dt_min=call.dt_min,
        dt_max=math.inf if call.dt_max is None else call.dt_max, exponentiated=call.exponentiated,
    )  # fmt: skip


def _ranges(call: SelectiveScan[Tensor]) -> Iterator[Range]:
    return request_ranges(call.requests, len(call.x), len(call.states), call.snapshots.slots)


_OPERATOR = Operator(
    "selective_scan", SelectiveScan, check=_check, reference=_reference, steps=_steps, names=REQUEST_NAMES,
    ranges=_ranges,
)  # fmt: skip
