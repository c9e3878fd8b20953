"""Calls the kernels from XLA."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neve.build.kernel import Constant, Kernel
from neve.build.target import choose_target
from neve.jax.requests import own_requests
from neve.jax.varying import vary_alike
from neve.ops.attention import dispatch
from neve.ops.attention.call import Constants, Inputs
from neve.runtime.card import Card, describe_card
from neve.runtime.rules import Allocation

# XLA has no None, and the exports take an empty array for one.
_ABSENT = Allocation((0,), "uint8")


def attend(x: Inputs[Array], c: Constants) -> tuple[Array, Array]:
    (out, lse, *_), *others = (_call_forward(launch, x) for launch in dispatch.forward_launches(x, c, _card()))
    for prefilled_out, prefilled_lse, *_ in others:
        prefilled = (own_requests(x).queries > dispatch.decoded_queries(x, c))[:, None]
        out, lse = jnp.where(prefilled[..., None], prefilled_out, out), jnp.where(prefilled, prefilled_lse, lse)
    return out, lse


def differentiate(
    x: Inputs[Array], results: tuple[Array, ...], c: Constants, deterministic: bool
) -> tuple[Array, Array, Array]:
    forward = dispatch.masses_launch(x, c, _card())
    masses = None if forward is None else _call_forward(forward, x)[-1]
    dq, dk, dv, *_ = _call(dispatch.backward_launch(x, c, _card(), deterministic), x, (*results, masses), ())
    dk, dv = (own.reshape(*x.k.shape[:-1], -1, own.shape[-1]).sum(-2) for own in (dk, dv))
    return dq, dk, dv


def _call_forward(launch: dispatch.Launch, x: Inputs[Array]) -> Sequence[Array]:
    return _call(launch, x, (), (Allocation(x.out_shape(), x.q.dtype.name), Allocation(x.q.shape[:-1], "float32")))


def _call(
    launch: dispatch.Launch, x: Inputs[Array], given: Sequence[Array | None], results: Sequence[Allocation]
) -> Sequence[Array]:
    name = _register(launch.kernel, len(launch.scalars), **launch.variant)
    allocations = (own or _ABSENT for own in (*results, *launch.allocations))
    call = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in allocations])
    absent = jnp.zeros(_ABSENT.shape, _ABSENT.dtype)
    scalars = (np.float64(own) if isinstance(own, float) else np.int64(own) for own in launch.scalars)
    inputs = [absent if own is None else own for own in (*launch.inputs(x), *given)]
    return vary_alike(call(*inputs, **{f"s{i}": own for i, own in enumerate(scalars)}), inputs)


@functools.cache
def _register(kernel: Kernel, scalars: int, /, **variant: Constant) -> str:
    """Once for each variant, as a process has only 1,024 handlers."""
    import jax_tvm_ffi

    name = "_".join(["neve", kernel.name, *map(str, variant.values())])
    function = kernel.load_for(choose_target(_capability(), kernel.archs), variant)[kernel.name]
    arguments = ["args", "rets", *(f"attrs.s{i}" for i in range(scalars))]
    jax_tvm_ffi.register_ffi_target(name, function, arguments, platform="gpu", allow_cuda_graph=True)
    return name


def _capability() -> tuple[int, int]:
    """A program is traced once for all its GPUs, so the first stands for them."""
    major, minor = map(int, jax.local_devices()[0].compute_capability.split("."))
    return major, minor


def _card() -> Card:
    return describe_card(choose_target(_capability()), jax.local_devices()[0].core_count)
