"""Attention over a length that is split among the devices of a mesh axis. The keys go round; the queries stay."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neve.jax import local
from neve.jax.local import Differentiated, Gradients, Operands, Results
from neve.ops.attention.call import OPEN_WINDOW, Constants


def serves(x: Operands, c: Constants) -> bool:
    """Whether each device sees all or nothing of any other's keys."""
    is_band = c.left < OPEN_WINDOW or 0 < c.right < OPEN_WINDOW or (c.right == 0 and x.q.shape[1] != x.k.shape[1])
    return x.layout == "dense" and not is_band and x.mask is None and x.alibi_slopes is None


def attend(x: Operands, c: Constants, axis: Hashable) -> Results:
    def merge(results: Results, visiting: Operands) -> Results:
        (out, lse), (own_out, own_lse) = results, local.attend(visiting, c._replace(right=OPEN_WINDOW))
        total = jnp.logaddexp(lse, own_lse)
        weights = (jnp.where(jnp.isneginf(total), 0, jnp.exp(part - total))[..., None] for part in (lse, own_lse))
        return out * next(weights) + own_out * next(weights), total

    def step(distance: Array, state: Any) -> Any:
        results, (k, v) = state
        visiting = x._replace(k=k, v=v, sinks=None)
        return _if_seen(c, axis, distance, merge, results, visiting), _pass_on((k, v), axis)

    out, lse = local.attend(x, c)
    (out, lse), _ = jax.lax.fori_loop(1, jax.lax.axis_size(axis), step, ((_wide(out), lse), _pass_on((x.k, x.v), axis)))
    return out.astype(x.q.dtype), lse


def differentiate(x: Operands, c: Constants, results: Differentiated, axis: Hashable) -> Gradients:
    """The keys' gradients travel with them, and are home after a whole turn."""

    def add(sums: Gradients, visiting: Operands) -> Any:
        gradients = local.differentiate(visiting, c._replace(right=OPEN_WINDOW), results)
        return jax.tree.map(jnp.add, sums, gradients)

    def step(distance: Array, state: Any) -> Any:
        sums, (k, v) = state
        dq, dk, dv = _if_seen(c, axis, distance, add, sums, x._replace(k=k, v=v))
        return (dq, *_pass_on((dk, dv), axis)), _pass_on((k, v), axis)

    dq, dk, dv = map(_wide, local.differentiate(x, c, results))
    state = (dq, *_pass_on((dk, dv), axis)), _pass_on((x.k, x.v), axis)
    (dq, dk, dv), _ = jax.lax.fori_loop(1, jax.lax.axis_size(axis), step, state)
    return dq.astype(x.q.dtype), dk.astype(x.q.dtype), dv.astype(x.q.dtype)


def _wide(array: Array) -> Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _pass_on(arrays: tuple[Array, Array], axis: Hashable) -> Any:
    size = jax.lax.axis_size(axis)
    return jax.lax.ppermute(arrays, axis, [(source, (source + 1) % size) for source in range(size)])


def _if_seen(
    c: Constants,
    axis: Hashable,
    distance: Array,
    update: Callable[[Any, Operands], Any],
    state: Any,
    visiting: Operands,
) -> Any:
    """Under a causal mask, keys that have come round the end of the ring are later than every query here."""
    if c.right != 0:
        return update(state, visiting)
    return jax.lax.cond(distance <= jax.lax.axis_index(axis), update, lambda state, _: state, state, visiting)
