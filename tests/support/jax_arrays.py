"""Carries the torch tests' batches to JAX, and results back to their oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import torch


def to_jax(tree):
    def convert(x):
        if not isinstance(x, torch.Tensor):
            return x
        if not x.is_floating_point():
            return jnp.asarray(x.numpy())
        return jnp.asarray(x.float().numpy().astype(getattr(jnp, str(x.dtype).removeprefix("torch."))))

    return jax.tree.map(convert, tree)


def to_torch(tree):
    return jax.tree.map(lambda x: torch.tensor(np.asarray(x, np.float32)).to(getattr(torch, x.dtype.name)), tree)


def results_and_gradients(operator, arguments, cotangents, **options):
    """The output and LSE, and the gradients of q, k, v and any sinks. Like the oracle, it is causal by default."""
    given = {"causal": True, **arguments, **options}
    names = [name for name in ("q", "k", "v", "sinks") if name in given]
    results, pull_back = jax.vjp(
        lambda *operands: operator(**given | dict(zip(names, operands, strict=True)), return_lse=True),
        *(given[name] for name in names),
    )
    return results, pull_back(tuple(own.reshape(x.shape) for own, x in zip(cotangents, results, strict=True)))
