"""Calls the kernels from XLA."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neve.build.arch import parse_target
from neve.build.kernel import Constant, Kernel
from neve.jax.requests import count_keys, own_requests
from neve.jax.varying import vary_alike
from neve.ops.attention.backward.steps import Forward, Gradients, launch_backward
from neve.ops.attention.call import Constants, Inputs
from neve.ops.attention.select import launch_forward
from neve.runtime import arrays, exports
from neve.runtime.gpu import Gpu, describe_gpu
from neve.runtime.steps import Launch, Steps

# XLA has no None, and the launchers take an empty array for one.
_ABSENT = arrays.Array("", (0,), "uint8", (1,))


def attend(x: Inputs[Array], c: Constants) -> tuple[Array, Array]:
    steps, values = Steps(_gpu(), len(x)), _by_slot(x)
    out, lse = steps.empty(x.out_shape(), x.q.dtype.name), steps.empty(x.q.shape[:-1], "float32")
    taken = launch_forward(Inputs(*describe_all(x)), c, out, lse, steps)
    # With two launches, each writes the rows of its own requests.
    first, *others = (_call(launch, values) for launch in steps.steps)
    for second in others:
        owners = own_requests(x)
        has_many_keys = False if x.kv_offsets is None else count_keys(x, owners.request) > taken.keys
        prefilled = ((owners.queries > taken.queries) | (has_many_keys & (owners.queries > 0)))[:, None]
        first[out.slot] = jnp.where(prefilled[..., None], second[out.slot], first[out.slot])
        first[lse.slot] = jnp.where(prefilled, second[lse.slot], first[lse.slot])
    return first[out.slot], first[lse.slot]


def differentiate(x: Inputs[Array], results: tuple[Array, ...], c: Constants) -> tuple[Array, Array, Array]:
    given = (*x, *results)
    steps, values, described = Steps(_gpu(), len(given)), _by_slot(given), describe_all(given)
    wanted = Gradients(*(steps.empty(array.shape, array.dtype.name) for array in (x.q, x.k, x.v)))
    launch_backward(Inputs(*described[: len(x)]), c, Forward(*described[len(x) :]), wanted, steps)
    for launch in steps.steps:
        values |= _call(launch, values)
    dq, dk, dv = (values[gradient.slot] for gradient in wanted)
    return dq, dk, dv


def describe(name: str, array: Array, slot: int = -1) -> arrays.Array:
    return arrays.Array(name, array.shape, array.dtype.name, arrays.contiguous_strides(array.shape), slot)


def describe_all(given: Sequence[Any]) -> list[Any]:
    return [None if array is None else describe("", array, slot) for slot, array in enumerate(given)]


def _by_slot(given: Sequence[Any]) -> dict[int, Array]:
    return {slot: array for slot, array in enumerate(given) if array is not None}


def _call(launch: Any, values: dict[int, Array]) -> dict[int, Array]:
    """A launcher takes inputs, then results, then scalars. The results are those that have no value yet."""
    assert isinstance(launch, Launch)
    arguments = exports.in_order(launch.kernel, launch.arguments)
    tensor_count = list(exports.parameters(launch.kernel).values()).count("Tensor")
    tensors, scalars = [x or _ABSENT for x in arguments[:tensor_count]], arguments[tensor_count:]
    input_count = 1 + max(position for position, x in enumerate(tensors) if x.slot in values)
    absent, results = jnp.zeros(_ABSENT.shape, _ABSENT.dtype), tensors[input_count:]
    inputs = [values.get(x.slot, absent) for x in tensors[:input_count]]
    name = _register(launch.kernel, len(scalars), **launch.variant)
    call = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results])
    attributes = {f"s{i}": np.float64(x) if isinstance(x, float) else np.int64(x) for i, x in enumerate(scalars)}
    found = vary_alike(call(*inputs, **attributes), inputs)
    return {x.slot: array for x, array in zip(results, found, strict=True) if x is not _ABSENT}


@functools.cache
def _register(kernel: Kernel, scalars: int, /, **variant: Constant) -> str:
    """Once for each variant, as a process has only 1,024 handlers."""
    import jax_tvm_ffi

    name = "_".join(["neve", kernel.name, *map(str, variant.values())])
    function = kernel.load_for(parse_target(_gpu().target_name), variant)[kernel.name]
    arguments = ["args", "rets", *(f"attrs.s{i}" for i in range(scalars))]
    jax_tvm_ffi.register_ffi_target(name, function, arguments, platform="gpu", allow_cuda_graph=True)
    return name


def _gpu() -> Gpu:
    """A program is traced once for all its GPUs, so the first stands for them."""
    first = jax.local_devices()[0]
    major, minor = map(int, first.compute_capability.split("."))
    return describe_gpu((major, minor), first.core_count)
