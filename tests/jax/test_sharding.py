"""On four simulated devices: the results against the oracle, and the collectives in the compiled program."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import neve.jax
from neve.jax import ffi, local
from tests.support.batches import Batch
from tests.support.gpus import H100
from tests.support.gradients import assert_gradients_match, draw_cotangents
from tests.support.jax_arrays import results_and_gradients, to_jax, to_torch


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("x", "y"), (request.param,) * 2, devices=jax.devices("cpu"))


def placed(mesh, spec, array):
    return jax.device_put(array, NamedSharding(mesh, P(*spec[: array.ndim])))


def run(function, *arguments):
    """Its results, and the names of its collectives."""
    compiled = jax.jit(function).lower(*arguments).compile()
    return compiled(*arguments), set(re.findall(r" (all-\w+|collective-permute)[-\w]*\(", compiled.as_text()))


@pytest.mark.parametrize(
    ("spec", "options", "expected"),
    [
        (("x", None, "y"), {"window": (9, None), "alibi_slopes": torch.arange(8.0).view(2, 4) / 8}, set()),
        ((None, ("x", "y")), {}, {"collective-permute"}),
        (("x", "y"), {"causal": False, "softcap": 3.0}, {"collective-permute"}),
        ((None, "x", "y"), {"sinks": torch.arange(4.0)}, None),
        ((None, "x"), {"window": (9, None)}, None),
        ((None, None, ("x", "y")), {"mask": torch.arange(4 * 24).view(4, 1, 24) % 5 > 0}, None),
    ],
    ids=["local", "causal ring", "ring", "ring with sinks", "gathered length", "gathered heads"],
)
def test_dense(mesh, spec, options, expected):
    batch = Batch.random("cpu", [24] * 2, [24] * 2, heads=(4, 2), width=16)
    cotangents = draw_cotangents(batch, with_lse=True)
    fitting = spec if spec[-1] != ("x", "y") or len(spec) < 3 else ()
    arguments = {name: placed(mesh, spec if name == "q" else fitting, x) for name, x in to_jax(batch.dense()).items()}
    given = [placed(mesh, fitting, x.reshape(2, 24, *x.shape[1:])) for x in to_jax(cotangents)]
    if expected is None and mesh.explicit_axes and "sinks" not in options:
        given = [placed(mesh, (), x) for x in given]
    both = functools.partial(results_and_gradients, neve.jax.attention, **to_jax(options))
    (results, gradients), collectives = run(both, arguments, given)
    if expected is not None:
        assert collectives == expected and gradients[1].sharding.is_equivalent_to(arguments["k"].sharding, 4)
    options = {**options, "masks": [options["mask"]] * 2} if "mask" in options else dict(options)
    options.pop("mask", None)
    batch.assert_matches(*to_torch(results), **options)
    assert_gradients_match(batch, cotangents, *to_torch(gradients), **options)


def test_ragged_and_paged_heads_run_locally(mesh):
    batch = Batch.random("cpu", [20, 9], [5, 9], heads=(8, 4), width=16)
    heads, cotangents = ("x", "y"), draw_cotangents(batch)

    def by_heads(array):
        return placed(mesh, (*[None] * (array.ndim - 2), heads) if array.ndim > 2 else (), array)

    given = [placed(mesh, (None, heads), x) for x in to_jax(cotangents)]
    both = functools.partial(results_and_gradients, neve.jax.ragged_attention)
    (_, gradients), collectives = run(both, jax.tree.map(by_heads, to_jax(batch.ragged())), given)
    assert not collectives
    assert_gradients_match(batch, cotangents, *to_torch(gradients))
    results, collectives = run(
        lambda x: neve.jax.paged_attention(**x, return_lse=True), jax.tree.map(by_heads, to_jax(batch.paged(4)))
    )
    assert not collectives
    batch.assert_matches(*to_torch(results))


def test_inside_a_shard_map(mesh):
    batch = Batch.random("cpu", [24] * 2, [24] * 2, heads=(4, 2), width=16)
    cotangents, spec = draw_cotangents(batch), ("x", None, "y")
    sinks = torch.arange(4.0)

    def attend(q, k, v, sinks):
        return neve.jax.attention(q, k, v, causal=True, mask=jnp.ones(24, bool), sinks=sinks)

    out, pull_back = jax.vjp(
        jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=(*[P(*spec)] * 3, P("y")), out_specs=P(*spec))),
        *(placed(mesh, spec, x) for x in to_jax(list(batch.dense().values()))),
        placed(mesh, ("y",), to_jax(sinks)),
    )
    gradients = pull_back(placed(mesh, spec, to_jax(cotangents[0]).reshape(out.shape)))
    assert_gradients_match(batch, cotangents, *to_torch(gradients), sinks=sinks)


@pytest.mark.parametrize("inside_shard_map", [False, True])
def test_the_kernels_are_called_with_each_devices_part(mesh, monkeypatch, inside_shard_map):
    """Only lowered, which needs no GPU."""
    monkeypatch.setattr(local, "has_gpu", lambda: True)
    monkeypatch.setattr(ffi, "_gpu", lambda: H100)
    monkeypatch.setattr(ffi, "_register", lambda kernel, scalars, **variant: kernel.name)
    spec = ("x", None, "y") if inside_shard_map else ("x", "y")
    q = placed(mesh, spec, jnp.zeros((2, 34, 6, 64), jnp.bfloat16))
    attend = functools.partial(neve.jax.attention, causal=True, sinks=jnp.zeros(3 if inside_shard_map else 6))
    if inside_shard_map:
        attend = jax.shard_map(attend, mesh=mesh, in_specs=P(*spec), out_specs=P(*spec))
    both = jax.jit(lambda q: jax.vjp(attend, q, q, q)[1](q)).trace(q)
    if not inside_shard_map and not mesh.explicit_axes:
        assert "attention_backward" in str(both.jaxpr)
        return
    part = "1x34x3x64" if inside_shard_map else "1x17x6x64"
    text = both.lower(lowering_platforms=("cuda",)).as_text()
    for name in ("prefill_attention", "attention_backward"):
        assert re.search(rf"custom_call @{name}\(.* : \(tensor<{part}xbf16>", text)
