"""Describes torch's tensors and devices to the code that needs no framework."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from neve.build.errors import UnsupportedError
from neve.runtime import torch_private
from neve.runtime.arrays import ADDRESS_PERIOD, Array
from neve.runtime.gpu import Gpu, describe_gpu

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def optional_dtype_name(name: str, dtype: Any) -> str | None:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype or None, not {dtype!r}")
    return None if dtype is None else DTYPE_NAMES[dtype]


@functools.cache
def find_gpu(device: torch.device) -> Gpu | None:
    """None for the CPU, which runs the references."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return describe_gpu((properties.major, properties.minor), properties.multi_processor_count)


def has_gpu_limits(tensor: Tensor) -> bool:
    """Whether the kernels' limits apply. They do on meta tensors, so that an engine can ask first."""
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
        raise UnsupportedError(f"tensors must be on a CUDA GPU or the CPU, not on {tensor.device}")
    return not tensor.is_cpu


def describe(name: str, tensor: Any, slot: int = -1) -> Array:
    """Refuses the kinds of tensor that no kernel can read, and those whose meaning a kernel would lose."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if torch_private.is_transformed():
        raise UnsupportedError("neve's operators do not run under torch.func's transforms, such as vmap, grad and jvp")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise UnsupportedError(f"{name} is a nested or sparse tensor; neve takes only strided ones")
    if type(tensor).__name__ == "DTensor":
        raise UnsupportedError(f"{name} is a DTensor: pass its local shard, from to_local()")
    if torch_private.may_have_tangents() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise UnsupportedError(f"{name} has a tangent, but neve has no forward-mode derivatives")
    # Dynamo cannot trace the offset, which is then checked when the op runs.
    offset: Any = 0 if torch.compiler.is_compiling() else tensor.storage_offset()
    address = offset * tensor.itemsize % ADDRESS_PERIOD
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return Array(name, tuple(tensor.shape), DTYPE_NAMES[tensor.dtype], tensor.stride(), slot, address, needs_gradient)


def check_same_device(tensors: Mapping[str, Tensor]) -> None:
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        if tensor.device != tensors[first].device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {tensors[first].device}")


def follow_autocast(x: Tensor) -> Tensor:
    """Casts as torch's own attention and `Linear` do, for the layers that stand in for those."""
    follows = isinstance(x, Tensor) and x.dtype != torch.float64 and (x.is_cuda or x.is_cpu)
    return x.to(torch.get_autocast_dtype(x.device.type)) if follows and torch.is_autocast_enabled(x.device.type) else x


def host_may_read(tensor: object) -> bool:
    """Whether it is a tensor whose values the host may wait for. Compiled code and CUDA graphs cannot."""
    if torch.compiler.is_compiling() or not isinstance(tensor, Tensor) or tensor.is_meta or is_fake(tensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
