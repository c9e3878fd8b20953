"""For each token of a packed batch, its request. Offsets are clamped as the kernels clamp them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neve.ops.attention.call import Inputs


class Owners(NamedTuple):
    request: Array
    query: Array
    queries: Array
    """How many queries the token's request has, or 0 for a token that none owns."""


def own_requests(x: Inputs[Array]) -> Owners:
    token = jnp.arange(len(x.q))
    if x.q_offsets is None:
        return Owners(token, jnp.zeros_like(token), jnp.ones_like(token))
    starts = jax.lax.cummax(x.q_offsets.clip(0, len(x.q))).astype(token.dtype)
    request = ((starts <= token[:, None]).sum(1) - 1).clip(0, max(x.requests() - 1, 0))
    owned = (token >= starts[0]) & (token < starts[-1])
    return Owners(request, token - starts[request], jnp.where(owned, starts[request + 1] - starts[request], 0))


def count_keys(x: Inputs[Array], request: Array) -> Array:
    """Of ragged requests."""
    assert x.kv_offsets is not None
    first, end = (x.kv_offsets[request + i].clip(0, len(x.k)) for i in (0, 1))
    return jnp.maximum(end - first if x.kv_lens is None else jnp.minimum(x.kv_lens[request], end - first), 0)
