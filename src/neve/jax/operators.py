"""The public functions. Their arguments are those of the torch operators of the same names, without `out`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from neve.build.errors import UnsupportedError
from neve.jax import local, sharding
from neve.jax.ffi import describe
from neve.jax.local import Operands, Results
from neve.jax.varying import vary_alike
from neve.ops.attention import checks
from neve.ops.attention.call import DIFFERENTIABLE, Constants, Inputs, Options, Window, settle_constants, window_sides
from neve.runtime import tally

# The inputs that callers know by other names.
_FIELDS = {"k_cache": "k", "v_cache": "v", "k_scale": "k_scales", "v_scale": "v_scales"}


def attention(
    q: Array, k: Array, v: Array, *, causal: bool = False, mask: Array | None = None, scale: float | None = None,
    window: Window | None = None, softcap: float | None = None, sinks: Array | None = None,
    alibi_slopes: Array | None = None, return_lse: bool = False, batch_invariant: bool = False,
    deterministic: bool = False,
) -> Any:  # fmt: skip
    """Dense attention. Shards of the batch and of the heads run locally, and those of the length in a ring.

    Args:
        q, k, v: `[batch, tokens, heads, head dim]`.
        causal, mask, deterministic: as in `neve.attention`.
        scale, window, softcap, sinks, alibi_slopes, return_lse, batch_invariant: as in `neve.attention`.

    Returns:
        The output, or it and the LSE.

    Raises:
        ValueError, TypeError: if the arrays and the options do not fit each other.
        UnsupportedError: for a call that no kernel serves, or a gradient that neve cannot give.
    """
    return _run(
        {"q": q, "k": k, "v": v}, {"mask": mask, "sinks": sinks, "alibi_slopes": alibi_slopes}, return_lse,
        Options(causal, scale, *window_sides(window), softcap, batch_invariant, deterministic=deterministic),
    )  # fmt: skip


def ragged_attention(
    q: Array, k: Array, v: Array, q_offsets: Array, kv_offsets: Array, *, causal: bool = False,
    kv_lens: Array | None = None, max_q_len: int | None = None, scale: float | None = None,
    window: Window | None = None, softcap: float | None = None, sinks: Array | None = None,
    alibi_slopes: Array | None = None, return_lse: bool = False, batch_invariant: bool = False,
    deterministic: bool = False,
) -> Any:  # fmt: skip
    """Attention for requests that are packed end to end (varlen). Shards of the heads run locally.

    Args:
        q, k, v: `[tokens, heads, head dim]`.
        q_offsets, kv_offsets: `[requests + 1]`, where each request's queries and keys start.
        causal, kv_lens, max_q_len, deterministic: as in `neve.ragged_attention`.
        scale, window, softcap, sinks, alibi_slopes, return_lse, batch_invariant: as in `neve.attention`.

    Returns:
        The output, or it and the LSE.

    Raises:
        ValueError, TypeError: if the arrays and the options do not fit each other.
        UnsupportedError: for a call that no kernel serves, or a gradient that neve cannot give.
    """
    options = Options(causal, scale, *window_sides(window), softcap, batch_invariant, max_q_len=max_q_len)
    return _run(
        {"q": q, "k": k, "v": v, "q_offsets": q_offsets, "kv_offsets": kv_offsets},
        {"kv_lens": kv_lens, "sinks": sinks, "alibi_slopes": alibi_slopes}, return_lse,
        options._replace(deterministic=deterministic),
    )  # fmt: skip


def paged_attention(
    q: Array, k_cache: Array, v_cache: Array, page_table: Array, kv_lens: Array, *, q_offsets: Array | None = None,
    page_offsets: Array | None = None, causal: bool = True, tree_mask: Array | None = None,
    k_scale: float | Array | None = None, v_scale: float | Array | None = None, max_q_len: int | None = None,
    scale: float | None = None, window: Window | None = None, softcap: float | None = None,
    sinks: Array | None = None, alibi_slopes: Array | None = None, return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:  # fmt: skip
    """Attention over a paged cache, which has no gradient. Shards of the heads run locally.

    Args:
        q: `[tokens, heads, head dim]`.
        k_cache, v_cache: `[pages, page size, KV heads, head dim]`.
        page_table, kv_lens: each request's pages, and its number of keys.
        q_offsets, page_offsets, causal, tree_mask, k_scale, v_scale, max_q_len: as in `neve.paged_attention`.
        scale, window, softcap, sinks, alibi_slopes, return_lse, batch_invariant: as in `neve.attention`.

    Returns:
        The output, or it and the LSE.

    Raises:
        ValueError, TypeError: if the arrays and the options do not fit each other.
        UnsupportedError: for a call that no kernel serves, or a gradient that neve cannot give.
    """
    scales: dict[str, Any] = {"k_scale": k_scale, "v_scale": v_scale}
    optional = {
        "q_offsets": q_offsets, "page_offsets": page_offsets, "tree_mask": tree_mask, "sinks": sinks,
        "alibi_slopes": alibi_slopes, **{name: scales.pop(name) for name in list(scales) if _is_array(scales[name])},
    }  # fmt: skip
    return _run(
        {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}, optional,
        return_lse,
        Options(causal, scale, *window_sides(window), softcap, batch_invariant, max_q_len=max_q_len, **scales),
    )  # fmt: skip


def _is_array(value: object) -> bool:
    return isinstance(value, (Array, np.ndarray))


def _run(required: Mapping[str, Any], optional: Mapping[str, Any], return_lse: bool, options: Options) -> Any:
    named = {**required, **{name: array for name, array in optional.items() if array is not None}}
    for name, array in named.items():
        if not _is_array(array):
            raise TypeError(f"{name} must be an array, not {type(array).__name__}")
    named = vary_alike({name: jnp.asarray(array) for name, array in named.items()})
    described = {_FIELDS.get(name, name): describe(name, array) for name, array in named.items()}
    checks.check_inputs(Inputs(**described), local.has_gpu())
    x: Operands = Inputs(**{_FIELDS.get(name, name): array for name, array in named.items()})
    if x.mask is not None:
        x = x._replace(mask=x.mask[(None,) * (4 - x.mask.ndim)])
    if tally.is_counting():
        tally.count_call()
    results = _compiled(x, settle_constants(options, x.q.shape[-1]))
    return results if return_lse else results[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _attend(x: Operands, c: Constants) -> Results:
    return sharding.attend(x, c)


def _attend_and_save(primals: Inputs[Any], c: Constants) -> tuple[Results, tuple[Operands, Results]]:
    given: dict[str, CustomVJPPrimal] = {
        name: primal for name, primal in primals._asdict().items() if primal is not None
    }
    if "page_table" in given:
        raise UnsupportedError("paged_attention has no gradient")
    for name, primal in given.items():
        if primal.perturbed and name not in DIFFERENTIABLE and jnp.issubdtype(primal.value.dtype, jnp.floating):
            raise UnsupportedError(f"attention has no gradient for {name}: use jax.lax.stop_gradient")
    x: Operands = Inputs(**{name: primal.value for name, primal in given.items()})
    if local.has_gpu():
        checks.check_differentiated_widths(x.q.shape[-1], x.v.shape[-1])
    results = sharding.attend(x, c)
    return results, (x, results)


def _differentiate(c: Constants, saved: tuple[Operands, Results], given: Results) -> tuple[Operands]:
    x, (out, lse) = saved
    d_out, d_lse = (
        jnp.zeros_like(result) if isinstance(primal, SymbolicZero) else primal
        for primal, result in zip(given, (out, lse), strict=True)
    )
    dq, dk, dv = sharding.differentiate(x, c, (out, lse, d_out, d_lse))
    if x.sinks is None:
        return (Inputs(dq, dk, dv),)
    delta = (out.astype(lse.dtype) * d_out).sum(-1) - d_lse
    d_sinks = -jnp.where(jnp.isneginf(lse), 0, jnp.exp(x.sinks - lse) * delta).sum(range(lse.ndim - 1))
    return (Inputs(dq, dk, dv, sharding.like_primal(d_sinks.astype(x.sinks.dtype), x.sinks)),)


_attend.defvjp(_attend_and_save, _differentiate, symbolic_zeros=True)
_compiled = jax.jit(_attend, static_argnums=1)
