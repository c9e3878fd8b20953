"""Inside `shard_map`, an array's type says over which mesh axes it varies."""

from typing import Any, TypeVar

import jax

T = TypeVar("T")


def vary_alike(arrays: T, others: Any = None) -> T:
    """Each of `arrays`, as varying over every axis that any of them, or of `others`, does."""

    def axes(array: jax.Array) -> Any:
        return jax.typeof(array).manual_axis_type.varying

    every = frozenset().union(*map(axes, jax.tree.leaves((arrays, others))))
    cast: T = jax.tree.map(lambda array: jax.lax.pcast(array, tuple(every - axes(array)), to="varying"), arrays)
    return cast
