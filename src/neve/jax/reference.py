"""Attention in plain JAX, a query at a time: what runs where there is no GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neve.jax.requests import own_requests
from neve.ops.attention.call import LOWEST_BIAS, Constants, Inputs

_QUERIES_AT_ONCE = 16


class _Query(NamedTuple):
    row: Array
    """Among all the tokens."""
    request: Array
    query: Array
    queries: Array


class _Keys(NamedTuple):
    """All that the query's request might hold."""

    k: Array
    v: Array
    positions: Array
    present: Array
    length: Array | int


def attend(x: Inputs[Array], c: Constants) -> tuple[Array, Array]:
    def attend_query(at: _Query) -> tuple[Array, Array]:
        logits, v = _logits_and_values(x, c, at)
        logits = _with_sinks(x, logits)
        lse = jax.nn.logsumexp(logits, axis=1)
        weights = jnp.where(jnp.isneginf(lse)[:, None], 0, jax.nn.softmax(logits))
        return (weights[:, :-1].T[..., None] * v).sum(0), jnp.where(at.queries > 0, lse, -jnp.inf)

    if x.requests() == 0:
        return jnp.zeros(x.out_shape(), x.q.dtype), jnp.full(x.q.shape[:-1], -jnp.inf, jnp.float32)
    out, lse = _map_queries(attend_query, x)
    return out.reshape(x.out_shape()).astype(x.q.dtype), lse.reshape(x.q.shape[:-1]).astype(jnp.float32)


def differentiate(x: Inputs[Array], results: tuple[Array, ...], c: Constants) -> tuple[Array, Array, Array]:
    """The gradient of the sum of P (dO . v - delta), with the LSE held still, is attention's."""
    dtype = jnp.promote_types(x.q.dtype, jnp.float32)
    out, lse, d_out, d_lse = (array.reshape(-1, *array.shape[x.q.ndim - 2 :]).astype(dtype) for array in results)
    unattended = jnp.isneginf(lse)
    lse, delta = jnp.where(unattended, jnp.inf, lse), jnp.where(unattended, 0, (out * d_out).sum(-1) - d_lse)

    def weights_of(logits: Array, at: _Query) -> Array:
        if x.mask is None or x.mask.dtype == bool:
            return jnp.exp(logits - lse[at.row, :, None])
        # Beside a huge bias the LSE has rounded the logarithm of the sum away, so the sum is taken again.
        still = jax.lax.stop_gradient(_with_sinks(x, logits))
        top = jnp.where(unattended[at.row, :, None], jnp.inf, still.max(1, keepdims=True))
        return jnp.exp(logits - top) / jnp.exp(still - top).sum(1, keepdims=True).clip(1)

    def total(operands: tuple[Array, Array, Array]) -> Array:
        wide = x._replace(q=operands[0], k=operands[1], v=operands[2])

        def of_query(at: _Query) -> Array:
            logits, v = _logits_and_values(wide, c, at)
            d_weights = (d_out[at.row] * v).sum(-1).T
            return (weights_of(logits, at) * (d_weights - delta[at.row, :, None])).sum()

        return jnp.sum(_map_queries(jax.checkpoint(of_query), x))

    if x.requests() == 0:
        return jnp.zeros_like(x.q), jnp.zeros_like(x.k), jnp.zeros_like(x.v)
    dq, dk, dv = jax.grad(total)((x.q.astype(dtype), x.k.astype(dtype), x.v.astype(dtype)))
    return dq.astype(x.q.dtype), dk.astype(x.q.dtype), dv.astype(x.q.dtype)


def _with_sinks(x: Inputs[Array], logits: Array) -> Array:
    sink = jnp.full(len(logits), -jnp.inf) if x.sinks is None else x.sinks
    return jnp.concatenate([logits, sink[:, None].astype(logits.dtype)], axis=1)


def _map_queries(function: Callable[[_Query], Any], x: Inputs[Array]) -> Any:
    if x.layout == "dense":
        row, queries = jnp.arange(x.q.shape[0] * x.q.shape[1]), x.q.shape[1]
        every = _Query(row, row // queries, row % queries, jnp.full_like(row, queries))
    else:
        every = _Query(jnp.arange(len(x.q)), *own_requests(x))
    return jax.lax.map(function, every, batch_size=_QUERIES_AT_ONCE)


def _logits_and_values(x: Inputs[Array], c: Constants, at: _Query) -> tuple[Array, Array]:
    """[heads, keys] and [keys, heads, head dim]. A key that the query cannot see may hold anything."""
    dtype, (heads, width) = jnp.promote_types(x.q.dtype, jnp.float32), x.q.shape[-2:]
    keys = _keys(x, at)
    ahead = keys.positions - (keys.length - at.queries + at.query)
    visible = (keys.present & (at.queries > 0) & (ahead >= -c.left) & (ahead <= c.right))[None]
    mask = _mask(x, at, ahead)
    if mask is not None and mask.dtype == bool:
        visible &= mask

    def read(rows: Array, scales: Array | None, constant: float) -> Array:
        rows = rows.astype(dtype) * (constant if scales is None else scales.reshape(-1, 1).astype(dtype))
        return jnp.where(visible.T[..., None], rows.repeat(heads // rows.shape[1], axis=1), 0)

    q = jnp.where(at.queries > 0, x.q.reshape(-1, heads, width)[at.row].astype(dtype), 0)
    logits = (q * read(keys.k, x.k_scales, c.k_scale)).sum(-1).T * c.scale
    if c.softcap:
        logits = c.softcap * jnp.tanh(logits / c.softcap)
    if x.alibi_slopes is not None:
        slopes = x.alibi_slopes[at.request] if x.alibi_slopes.ndim == 2 else x.alibi_slopes
        logits -= slopes.astype(dtype)[:, None] * abs(ahead)
    if mask is not None and mask.dtype != bool:
        logits += jnp.where(jnp.isneginf(mask), -jnp.inf, mask.astype(dtype).clip(LOWEST_BIAS))
    return jnp.where(visible, logits, -jnp.inf), read(keys.v, x.v_scales, c.v_scale)


def _keys(x: Inputs[Array], at: _Query) -> _Keys:
    if x.layout == "dense":
        positions = jnp.arange(x.k.shape[1])
        return _Keys(x.k[at.request], x.v[at.request], positions, positions >= 0, len(positions))
    # Ragged keys are pages of one key, listed in order.
    k, v = (array if x.page_table is not None else array[:, None] for array in (x.k, x.v))
    table = jnp.arange(len(k)) if x.page_table is None else x.page_table
    page_offsets = x.kv_offsets if x.page_table is None else x.page_offsets
    if page_offsets is None:
        table, first, end = table[at.request], jnp.asarray(0), jnp.asarray(table.shape[1])
    else:
        first, end = (page_offsets[at.request + i].clip(0, len(table)) for i in (0, 1))
    page_size = k.shape[1]
    length = jnp.maximum(end - first, 0) * page_size
    if x.kv_lens is not None:
        length = x.kv_lens[at.request].clip(0, length)
    positions = jnp.arange(len(table) * page_size) - first * page_size
    present = ((table >= 0) & (table < len(k))).repeat(page_size) & (positions >= 0) & (positions < length)
    k, v = (array[table] if len(array) else jnp.zeros((len(table), *array.shape[1:])) for array in (k, v))
    return _Keys(k.reshape(-1, *k.shape[2:]), v.reshape(-1, *v.shape[2:]), positions, present, length)


def _mask(x: Inputs[Array], at: _Query, ahead: Array) -> Array | None:
    """The caller's, which broadcasts to [heads, keys]."""
    if x.mask is not None and x.mask.size > 0:
        return x.mask[at.request % x.mask.shape[0], :, at.query % x.mask.shape[2]]
    if x.tree_mask is None or x.tree_mask.size == 0:
        return None
    column = ahead + at.query
    return (x.tree_mask[at.row, column.clip(0)] | (column < 0) | (column >= x.tree_mask.shape[1]))[None]
