"""The requests of a recurrent layer's call: whose tokens are where, and which slots of the pool hold their states."""

import itertools
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.runtime.arrays import Array
from neve.runtime.checks import INDICES, check_axes, check_dtype, check_served_count, check_shape
from neve.runtime.ranges import PADDING, Range, offset_ranges
from neve.runtime.records import A, Strided

_MOST_TOKENS = 2**30


class Requests(NamedTuple, Generic[A]):
    """The field `requests` of a record."""

    slots: Strided[A]
    q_offsets: Strided[A] | None
    fresh: Strided[A] | None
    initial_slots: Strided[A] | None


class Snapshots(NamedTuple, Generic[A]):
    """The field `snapshots` of a record."""

    slots: Strided[A] | None
    interval: int


REQUEST_NAMES = {f"requests.{name}": name for name in Requests._fields}
REQUEST_NAMES |= {f"snapshots.{name}": f"snapshot_{name}" for name in Snapshots._fields}


def check_requests(requests: Requests[Array], rows: Array, states: Array, on_gpu: bool) -> None:
    """`rows` is any tensor with a row for each token."""
    slots, tokens = requests.slots, rows.shape[0]
    for indices in (slots, requests.q_offsets, requests.initial_slots):
        if indices is not None:
            check_dtype(indices, INDICES)
    if slots.ndim != 2:
        check_axes(slots, "requests", hint="; or [requests, n] to keep the states after each one's last n tokens")
    elif slots.shape[1] == 0:
        raise ValueError(f"slots must have at least one column, but its shape is {list(slots.shape)}")
    count = slots.shape[0]
    if requests.q_offsets is not None:
        check_shape(requests.q_offsets, [count + 1], "one more than slots has requests")
    elif count != tokens:
        raise ValueError(
            f"slots has {count} requests and {rows.name} {tokens} tokens, so q_offsets must say whose they are"
        )
    for own in (requests.initial_slots, requests.fresh):
        if own is not None:
            check_shape(own, [count], "one for each request of slots")
    if requests.fresh is not None:
        check_dtype(requests.fresh, ["bool"])
    if on_gpu:
        check_served_count(f"the number of tokens in {rows.name}", tokens, _MOST_TOKENS)
        check_served_count("the size of slots", slots.size, _MOST_TOKENS)
        check_served_count("the number of slots in states", states.shape[0])


def request_ranges(
    requests: Requests[Tensor], tokens: int, pool: int, snapshot_slots: Tensor | None = None
) -> Iterator[Range]:
    yield from offset_ranges("q_offsets", requests.q_offsets, tokens)
    yield Range("slots", requests.slots, PADDING, pool - 1)
    yield Range("initial_slots", requests.initial_slots, PADDING, pool - 1)
    yield Range("snapshot_slots", snapshot_slots, PADDING, pool - 1)


def run_token_by_token(
    requests: Requests[Tensor],
    states: Tensor,
    out: Tensor,
    take: Callable[[Tensor, int], tuple[Tensor, Tensor]],
    snapshots: Snapshots[Tensor] | None = None,
) -> None:
    """The references' loop. `take(state, token)` gives the next state and the token's result."""
    tokens, pool = len(out), range(len(states))
    kept = (requests.slots if requests.slots.dim() == 2 else requests.slots[:, None]).tolist()
    initial = [row[0] for row in kept] if requests.initial_slots is None else requests.initial_slots.tolist()
    fresh = [False] * len(kept) if requests.fresh is None else requests.fresh.tolist()
    offsets = range(tokens + 1) if requests.q_offsets is None else requests.q_offsets.clamp(0, tokens).tolist()
    spans = itertools.pairwise(itertools.accumulate(offsets, max))
    out.zero_()
    for request, (first, end) in enumerate(spans):
        if initial[request] not in pool:
            continue
        state = torch.zeros_like(states[0]) if fresh[request] else states[initial[request]]
        wanted = [*zip(range(max(first, end - len(kept[request])), end), kept[request], strict=False)]
        if snapshots is not None and snapshots.slots is not None:
            tokens_before = range(first + snapshots.interval - 1, end, snapshots.interval)
            wanted += zip(tokens_before, snapshots.slots[request].tolist(), strict=False)
        for token in range(first, end):
            state, out[token] = take(state, token)
            for slot in (slot for after, slot in wanted if after == token and slot in pool):
                states[slot] = state
