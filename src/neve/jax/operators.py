"""The public functions. Their arguments are those of the torch operators of the same names, without `out`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from neve.build.errors import UnsupportedError
from neve.jax import local, sharding
from neve.jax.local import Operands, Results
from neve.jax.varying import vary_alike
from neve.ops.attention import rules
from neve.ops.attention.call import FIELDS, Constants, Inputs, settle_constants
from neve.ops.attention.options import Window
from neve.runtime.rules import Array as Described
from neve.runtime.rules import Arrays


def attention(
    q: Array, k: Array, v: Array, *, causal: bool = False, mask: Array | None = None, scale: float | None = None,
    window: Window | None = None, softcap: float | None = None, sinks: Array | None = None,
    alibi_slopes: Array | None = None, return_lse: bool = False, batch_invariant: bool = False,
    deterministic: bool = False,
) -> Any:  # fmt: skip
    """As `neve.attention`. Shards of the batch and of the heads run locally, and those of the length in a ring."""
    return _run(
        rules.check_attention, {"q": q, "k": k, "v": v}, {"mask": mask, "sinks": sinks, "alibi_slopes": alibi_slopes},
        return_lse, deterministic, causal=causal, scale=scale, window=window, softcap=softcap,
        batch_invariant=batch_invariant,
    )  # fmt: skip


def ragged_attention(
    q: Array, k: Array, v: Array, q_offsets: Array, kv_offsets: Array, *, causal: bool = False,
    kv_lens: Array | None = None, max_q_len: int | None = None, scale: float | None = None,
    window: Window | None = None, softcap: float | None = None, sinks: Array | None = None,
    alibi_slopes: Array | None = None, return_lse: bool = False, batch_invariant: bool = False,
    deterministic: bool = False,
) -> Any:  # fmt: skip
    """As `neve.ragged_attention`. Shards of the heads run locally."""
    return _run(
        rules.check_ragged_attention, {"q": q, "k": k, "v": v, "q_offsets": q_offsets, "kv_offsets": kv_offsets},
        {"kv_lens": kv_lens, "sinks": sinks, "alibi_slopes": alibi_slopes}, return_lse, deterministic, causal=causal,
        max_q_len=max_q_len, scale=scale, window=window, softcap=softcap, batch_invariant=batch_invariant,
    )  # fmt: skip


def paged_attention(
    q: Array, k_cache: Array, v_cache: Array, page_table: Array, kv_lens: Array, *, q_offsets: Array | None = None,
    page_offsets: Array | None = None, causal: bool = True, tree_mask: Array | None = None,
    k_scale: float | Array | None = None, v_scale: float | Array | None = None, max_q_len: int | None = None,
    scale: float | None = None, window: Window | None = None, softcap: float | None = None,
    sinks: Array | None = None, alibi_slopes: Array | None = None, return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:  # fmt: skip
    """As `neve.paged_attention`. Shards of the heads run locally. It has no gradient."""
    scales: dict[str, Any] = {"k_scale": k_scale, "v_scale": v_scale}
    optional = {
        "q_offsets": q_offsets, "page_offsets": page_offsets, "tree_mask": tree_mask, "sinks": sinks,
        "alibi_slopes": alibi_slopes, **{name: scales.pop(name) for name in list(scales) if _is_array(scales[name])},
    }  # fmt: skip
    return _run(
        rules.check_paged_attention,
        {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}, optional,
        return_lse, False, causal=causal, max_q_len=max_q_len, scale=scale, window=window, softcap=softcap,
        batch_invariant=batch_invariant, **scales,
    )  # fmt: skip


def _is_array(value: object) -> bool:
    return isinstance(value, (Array, np.ndarray))


def _run(
    check: Callable[[Arrays, bool], None], required: Mapping[str, Any], optional: Mapping[str, Any], return_lse: bool,
    deterministic: bool, **options: Any,
) -> Any:  # fmt: skip
    named = {**required, **{name: array for name, array in optional.items() if array is not None}}
    for name, array in named.items():
        if not _is_array(array):
            raise TypeError(f"{name} must be an array, not {type(array).__name__}")
    named = vary_alike({name: jnp.asarray(array) for name, array in named.items()})
    check(_describe(named), local.has_gpu())
    x: Operands = Inputs(**{FIELDS.get(name, name): array for name, array in named.items()})
    results = _compiled(x.with_all_axes(), settle_constants(x.q.shape[-1], **options), bool(deterministic))
    return results if return_lse else results[0]


def _describe(named: Mapping[str, Array]) -> Arrays:
    return {name: Described(name, array.shape, array.dtype.name) for name, array in named.items()}


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(x: Operands, c: Constants, deterministic: bool) -> Results:
    return sharding.attend(x, c)


def _attend_and_save(
    primals: Inputs[Any], c: Constants, deterministic: bool
) -> tuple[Results, tuple[Operands, Results]]:
    given: dict[str, CustomVJPPrimal] = {name: own for name, own in primals._asdict().items() if own is not None}
    if "page_table" in given:
        raise UnsupportedError("paged_attention has no gradient")
    for name, own in given.items():
        if own.perturbed and name not in rules.DIFFERENTIABLE and jnp.issubdtype(own.value.dtype, jnp.floating):
            raise UnsupportedError(f"attention has no gradient for {name}: use jax.lax.stop_gradient")
    x: Operands = Inputs(**{name: own.value for name, own in given.items()})
    rules.check_gradients(_describe({"q": x.q, "v": x.v}), local.has_gpu())
    results = sharding.attend(x, c)
    return results, (x, results)


def _differentiate(
    c: Constants, deterministic: bool, saved: tuple[Operands, Results], given: Results
) -> tuple[Operands]:
    x, (out, lse) = saved
    d_out, d_lse = (
        jnp.zeros_like(result) if isinstance(own, SymbolicZero) else own
        for own, result in zip(given, (out, lse), strict=True)
    )
    dq, dk, dv = sharding.differentiate(x, c, (out, lse, d_out, d_lse), deterministic)
    if x.sinks is None:
        return (Inputs(dq, dk, dv),)
    delta = (out.astype(lse.dtype) * d_out).sum(-1) - d_lse
    d_sinks = -jnp.where(jnp.isneginf(lse), 0, jnp.exp(x.sinks - lse) * delta).sum(range(lse.ndim - 1))
    return (Inputs(dq, dk, dv, sharding.like_primal(d_sinks.astype(x.sinks.dtype), x.sinks)),)


_attend.defvjp(_attend_and_save, _differentiate, symbolic_zeros=True)
_compiled = jax.jit(_attend, static_argnums=(1, 2))
