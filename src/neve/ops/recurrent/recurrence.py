"""What the gated delta rule and the selective scan share: their limits on a GPU, and the way to recurrence.cu."""

import math
from typing import Any

from neve.build.errors import UnsupportedError
from neve.ops.recurrent.kernels import KEY_DIMS, RECURRENCE, recurrence_variant
from neve.ops.recurrent.requests import Requests, Snapshots, check_requests
from neve.runtime.arrays import VECTOR, Allocation, Array, ceil_div
from neve.runtime.checks import (
    INDICES,
    INT32_MAX,
    Outputs,
    as_count,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_shape,
)
from neve.runtime.steps import Steps

# So many tokens take less time one by one than their state takes to move.
_LONGEST_BY_TOKENS = 16
_CHUNK = 32
_SHORTEST_CUT = 2048
# Cutting a request repeats its work once for the summary, and for a delta rule once more for the transition matrix.
_LEAST_GAIN = {"delta": 5, "channel_delta": 4, "scan": 3}
_PLAN_ROW = 8
_WIDEST_VALUES = 2**16


def check_recurrence(
    requests: Requests[Array], q: Array, k: Array, v: Array, states: Array, *, keys_last: bool, on_gpu: bool
) -> Outputs:
    check_float(v, on_gpu)
    for array in (v, k):
        check_axes(array, "tokens", "heads", "head dim")
    for array in (k, q):
        check_dtype(array, [v.dtype])
    (tokens, heads, _), (_, key_heads, key_dim) = v.shape, k.shape
    check_shape(k, [tokens, key_heads, key_dim], f"a row for each token of {v.name}")
    check_shape(q, k.shape, f"that of {k.name}")
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"the {heads} heads of {v.name} must be a multiple of the {key_heads} of {k.name}")
    check_dtype(states, list(dict.fromkeys(["float32", v.dtype])))
    sides = (v, k) if keys_last else (k, v)
    check_axes(states, "slots", "heads", *(f"head dim of {side.name}" for side in sides))
    reason = f"the heads of {v.name}, then the head dims of {sides[0].name} and {sides[1].name}"
    check_shape(states, [states.shape[0], heads, *(side.shape[2] for side in sides)], reason)
    if states.size > 0 and not any(states.strides[axis] == 1 or states.shape[axis] == 1 for axis in (2, 3)):
        raise ValueError(
            "the last dimension of states must be contiguous, or the one before it, "
            f"but its strides are {states.strides}"
        )
    check_requests(requests, v, states, on_gpu)
    if on_gpu:
        _check_served(k, v, states)
    return {"out": Allocation(v.shape, v.dtype)}


def check_options(requests: Requests[Array], snapshots: Snapshots[Array], max_q_len: int | None, on_gpu: bool) -> None:
    if max_q_len is not None:
        as_count("max_q_len", max_q_len)
    if snapshots.interval <= 0 or snapshots.interval % _CHUNK != 0:
        raise ValueError(f"snapshot_interval must be a positive multiple of {_CHUNK}, not {snapshots.interval}")
    if (slots := snapshots.slots) is not None:
        check_dtype(slots, INDICES)
        check_axes(slots, "requests", "snapshots")
        check_shape(slots, [requests.slots.shape[0], slots.shape[1]], "a row for each request of slots")
        if on_gpu:
            check_served_count("the size of snapshot_slots", slots.size)


def check_gate(gate: Array | None, shape: list[int], reason: str, on_gpu: bool) -> None:
    if gate is not None:
        check_float(gate, on_gpu)
        check_shape(gate, shape, reason)


def _check_served(k: Array, v: Array, states: Array) -> None:
    for array, widest in ((k, KEY_DIMS[-1]), (v, _WIDEST_VALUES)):
        if (dim := array.shape[2]) % VECTOR != 0 or not 0 < dim <= widest:
            raise UnsupportedError(
                f"the head dim of {array.name} is {dim}; on a GPU it must be a multiple of {VECTOR}, up to {widest}"
            )
    check_served_count(f"the number of heads in {v.name}", v.shape[1], _WIDEST_VALUES)
    rows = states if states.strides[3] == 1 else states._replace(strides=(*states.strides[:2], states.strides[3], 1))
    if states.size > 0 and not rows.rows_start_on(4 * states.itemsize):
        raise UnsupportedError(
            f"on a GPU every row of states must start on a multiple of 4 elements, but it starts "
            f"{states.address % (4 * states.itemsize)} bytes past one, and its strides are {states.strides}"
        )


def _longest_by_tokens(requests: Requests[Array]) -> int:
    return max(_LONGEST_BY_TOKENS, math.prod(requests.slots.shape[1:]))


def _longest(requests: Requests[Array], tokens: int, max_q_len: int | None, batch_invariant: bool) -> int:
    longest = 1 if requests.q_offsets is None else tokens
    return longest if max_q_len is None or batch_invariant else min(longest, max_q_len)


def may_have_prompts(requests: Requests[Array], tokens: int, max_q_len: int | None) -> bool:
    return _longest(requests, tokens, max_q_len, False) > _longest_by_tokens(requests)


def launch_recurrence(
    rule: str, requests: Requests[Array], snapshots: Snapshots[Array], inputs: dict[str, Array], out: Array,
    steps: Steps, *, max_q_len: int | None, batch_invariant: bool, **arguments: Any,
) -> None:  # fmt: skip
    """`inputs` are q, k, v and any other tensor whose rows the kernels read in vectors."""
    (tokens, heads, value_dim), slots = out.shape, requests.slots
    if out.size == 0:
        return
    key_dim = next(dim for dim in KEY_DIMS if dim >= inputs["k"].shape[2])
    variant = recurrence_variant(out.dtype, rule, key_dim)
    by_tokens, longest = _longest_by_tokens(requests), _longest(requests, tokens, max_q_len, batch_invariant)

    inputs = {name: steps.in_vectors(x) for name, x in inputs.items()}
    written, plan, summaries = out if out.is_in_vectors() else steps.empty(out.shape, out.dtype), None, None
    if variant["chunked"] and longest > by_tokens and slots.size > 0:
        segments = min(slots.shape[0], tokens // (by_tokens + 1))
        parts = steps.gpu.sm_count // (heads * ceil_div(value_dim, 128))
        if longest >= _SHORTEST_CUT and parts >= _LEAST_GAIN[rule] and not batch_invariant:
            summaries = steps.empty((parts, heads, value_dim + (1 if rule == "scan" else key_dim), key_dim), "float32")
            segments += parts
        plan = steps.empty((1 + segments, _PLAN_ROW), "int32")
    steps.launch(
        RECURRENCE, variant, **inputs, **requests._asdict(), **arguments, out=written, plan=plan, summaries=summaries,
        snapshot_slots=snapshots.slots, snapshot_interval=min(snapshots.interval, INT32_MAX),
        longest_by_tokens=by_tokens, least_gain=_LEAST_GAIN[rule], sm_count=steps.gpu.sm_count,
    )  # fmt: skip
    steps.copy(out, written)
