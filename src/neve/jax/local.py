"""Attention on one device: by the kernels on a GPU, and by the reference elsewhere."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neve.jax import ffi, reference
from neve.ops.attention.call import Constants, Inputs

Operands = Inputs[Array]
Results = tuple[Array, Array]
"""The output and the LSE."""
Differentiated = tuple[Array, Array, Array, Array]
"""Those, and their gradients."""
Gradients = tuple[Array, Array, Array]


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def attend(x: Operands, c: Constants) -> Results:
    if x.q.size == 0:
        return jnp.zeros(x.out_shape(), x.q.dtype), jnp.zeros(x.q.shape[:-1], jnp.float32)
    results: Results = _by_platform(functools.partial(ffi.attend, c=c), functools.partial(reference.attend, c=c), x)
    return results


def differentiate(x: Operands, c: Constants, results: Differentiated) -> Gradients:
    """The results may be those of more keys than x has."""
    if x.q.size == 0 or x.k.size == 0:
        return jnp.zeros_like(x.q), jnp.zeros_like(x.k), jnp.zeros_like(x.v)
    by_kernel = functools.partial(ffi.differentiate, c=c)
    gradients: Gradients = _by_platform(by_kernel, functools.partial(reference.differentiate, c=c), x, results)
    return gradients


def _by_platform(by_kernel: Callable[..., Any], plainly: Callable[..., Any], *arguments: Any) -> Any:
    return jax.lax.platform_dependent(*arguments, cuda=by_kernel, default=plainly) if has_gpu() else plainly(*arguments)
