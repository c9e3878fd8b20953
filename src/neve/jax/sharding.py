"""Runs attention on each device's part of its arrays, and under `vmap`.

The parts follow q's sharding: its batch, its heads if the KV heads divide among as many devices, and its length if
a ring serves the call. Any other axis is gathered.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from neve.jax import local, ring
from neve.jax.local import Differentiated, Gradients, Operands, Results
from neve.ops.attention.call import Constants, Inputs


class _Step(NamedTuple):
    """A direction of attention. Its arguments are the inputs, then any arrays that are laid out like q."""

    constants: Constants
    is_backward: bool

    def run(self, ring_axis: Any, x: Operands, *results: Array) -> Sequence[Array]:
        runner: Any = ring if ring_axis else local
        backward = (results,) if self.is_backward else ()
        function = runner.differentiate if backward else runner.attend
        return tuple(function(x, self.constants, *backward, *[ring_axis] * bool(ring_axis)))


def attend(x: Operands, c: Constants) -> Results:
    out, lse = _mappable(_Step(c, is_backward=False))(x)
    return out, lse


def differentiate(x: Operands, c: Constants, results: Differentiated) -> Gradients:
    dq, dk, dv = _mappable(_Step(c, is_backward=True))(x, *results)
    return like_primal(dq, x.q), like_primal(dk, x.k), like_primal(dv, x.v)


def like_primal(gradient: Array, primal: Array) -> Array:
    """On an explicit mesh, a sharding is part of the type."""
    sharding = jax.typeof(primal).sharding
    return jax.sharding.reshard(gradient, sharding) if sharding.mesh.explicit_axes else gradient


def _mappable(step: _Step) -> Any:
    function: Any = jax.custom_batching.custom_vmap(functools.partial(_partition, step))

    def mapped(size: int, is_mapped: Any, *arguments: Any) -> tuple[Any, Any]:
        x: Operands = arguments[0]
        is_dense = x.q.ndim - is_mapped[0].q == 4
        if is_dense and all(item is None for item in x[3:]):
            # Nothing belongs to one batch alone, so they are joined.
            def join(array: Array, has_axis: bool) -> Array:
                return jax.lax.collapse(array if has_axis else jax.lax.broadcast(array, (size,)), 0, 2)

            batch = x.q.shape[-4]
            joined = function(*jax.tree.map(join, list(arguments), list(is_mapped)))
            outputs = tuple(item.reshape(size, batch, *item.shape[1:]) for item in joined)
        else:

            def one(index: Array) -> Any:
                return function(
                    *jax.tree.map(lambda item, has: item[index] if has else item, list(arguments), is_mapped)
                )

            outputs = jax.lax.map(one, jnp.arange(size))
        return outputs, (True,) * len(outputs)

    function.def_vmap(mapped)
    return function


class _Layout(NamedTuple):
    arguments: tuple[Any, ...]
    outputs: tuple[PartitionSpec, ...]
    ring_axis: Any


def _lay_out(step: _Step, sharding: Any, x: Operands, *results: Array) -> _Layout:
    spec: tuple[Any, ...] = (*sharding.spec, *[None] * x.q.ndim)

    def dividing(axis: int, size: int) -> Any:
        names = spec[axis] if isinstance(spec[axis], tuple) else filter(None, [spec[axis]])
        return spec[axis] if size % math.prod(sharding.mesh.shape[name] for name in names) == 0 else None

    heads = dividing(x.q.ndim - 2, x.k.shape[-2])
    batch = dividing(0, x.q.shape[0]) if x.layout == "dense" else None
    length = dividing(1, math.gcd(x.q.shape[1], x.k.shape[1])) if ring.serves(x, step.constants) else None
    rows = (batch, length, heads) if x.layout == "dense" else (None, heads)
    keys = rows if x.page_table is None else (None, *rows)
    axes = {"q": rows, "k": keys, "v": keys, "sinks": (heads,), "k_scales": (heads,), "v_scales": (heads,)}
    if x.alibi_slopes is not None:
        axes["alibi_slopes"] = (batch, heads)[-x.alibi_slopes.ndim :]
    if x.layout == "dense":
        axes["mask"] = batch, heads

    def spec_of(name: str, array: Array) -> PartitionSpec:
        return PartitionSpec(
            *(item if n > 1 else None for item, n in zip(axes.get(name, ()), array.shape, strict=False))
        )

    specs: Inputs[Any] = Inputs(**{name: spec_of(name, item) for name, item in x._asdict().items() if item is not None})
    return _Layout((specs, *[specs.q] * len(results)), specs[:3] if results else (specs.q, specs.q), length)


def _partition(step: _Step, *arguments: Any) -> Sequence[Array]:
    sharding = jax.typeof(arguments[0].q).sharding
    mesh = sharding.mesh
    if mesh.explicit_axes:
        layout = _lay_out(step, sharding, *arguments)
        arguments = jax.sharding.reshard(
            arguments, jax.tree.map(lambda item: NamedSharding(mesh, item), layout.arguments)
        )
        outputs: Sequence[Array] = jax.shard_map(
            functools.partial(step.run, layout.ring_axis), mesh=mesh, in_specs=layout.arguments,
            out_specs=layout.outputs, check_vma=False,
        )(*arguments)  # fmt: skip
        return outputs
    if jax.device_count() == 1 or (mesh.manual_axes and not mesh.auto_axes):
        return step.run(None, *arguments)
    return _partition_when_compiled(step, *arguments)


def _partition_when_compiled(step: _Step, *arguments: Any) -> Sequence[Array]:
    """On an automatic mesh only the compiler knows the shardings."""
    structure: Any
    arrays, structure = jax.tree.flatten(arguments)

    def run(ring_axis: Any, *leaves: Array) -> Sequence[Array]:
        return step.run(ring_axis, *structure.unflatten(leaves))

    def partition(mesh: Any, shapes: Any, output_shapes: Any) -> Any:
        layout = _lay_out(step, shapes[0].sharding, *structure.unflatten(shapes))
        outputs, inputs = jax.tree.map(lambda item: NamedSharding(mesh, item), (layout.outputs, layout.arguments))
        return mesh, functools.partial(run, layout.ring_axis), tuple(outputs), tuple(jax.tree.leaves(inputs))

    # The rule only passes shardings on: from q to the results, or from each operand to its gradient.
    factors = [[f"a{i}_{axis}" for axis in range(array.ndim)] for i, array in enumerate(arrays)]
    passed = [[*factors[0][:-1], factors[2][-1]], factors[0][:-1]] if not step.is_backward else factors[:3]
    rule = " -> ".join(", ".join(map(" ".join, side)) for side in (factors, passed))
    partitioned: Any = custom_partitioning(lambda *leaves: run(None, *leaves))
    partitioned.def_partition(partition, sharding_rule=rule)
    return tuple(partitioned(*arrays))
