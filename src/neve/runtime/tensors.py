"""Checks on torch tensors: their device, gradients and layout."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from neve.build.errors import UnsupportedError
from neve.runtime.rules import VECTOR, Allocation, Array

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""A shape, strides and a dtype."""

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}


def dtype_name(tensor: torch.Tensor) -> str:
    return DTYPE_NAMES[tensor.dtype]


def layout_of(allocation: Allocation) -> Layout:
    return tuple(allocation.shape), allocation.all_strides(), getattr(torch, allocation.dtype)


def optional_dtype_name(name: str, dtype: Any) -> str | None:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype or None, not {dtype!r}")
    return None if dtype is None else DTYPE_NAMES[dtype]


def describe(
    required: Mapping[str, Any], optional: Mapping[str, Any], differentiable: Collection[str] = ()
) -> dict[str, Array]:
    """The tensors of a call, by name, without the optional ones that are None. They must share a device."""
    arrays: dict[str, Array] = {}
    first = next(iter(required))
    for name, tensor in (*required.items(), *optional.items()):
        if tensor is None and name in optional:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != required[first].device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {required[first].device}")
        if tensor.requires_grad and torch.is_grad_enabled() and name not in differentiable:
            raise UnsupportedError(f"{name} requires a gradient, which neve cannot give: use torch.no_grad()")
        arrays[name] = Array(name, tensor.shape, dtype_name(tensor))
    return arrays


def needs_kernel(tensor: torch.Tensor) -> bool:
    """Whether a kernel's limits apply. They do on meta tensors, so that an engine can ask first."""
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
        raise UnsupportedError(f"tensors must be on a CUDA GPU or the CPU, not on {tensor.device}")
    return not tensor.is_cpu


def check_rows(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if (
            tensor is not None
            and tensor.dim() > 0
            and tensor.stride(-1) != 1
            and tensor.shape[-1] > 1
            and tensor.numel() > 0
        ):
            raise ValueError(f"the last dimension of {name} must be contiguous, but its stride is {tensor.stride(-1)}")


def check_writable(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None or tensor.numel() == 0:
            continue
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            if stride == 0 and size > 1:
                raise ValueError(f"{name} is written, so it must not be a broadcast view (strides {tensor.stride()})")


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether every row starts on a multiple of `VECTOR` elements."""
    # Dynamo cannot trace the offset. There the kernel's launcher checks it.
    if not torch.compiler.is_compiling() and tensor.storage_offset() % VECTOR != 0:
        return False
    for size, stride in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True):
        if stride % VECTOR != 0 and size > 1:
            return False
    return True


def check_aligned(**tensors: torch.Tensor) -> None:
    """For tensors that are too large to copy."""
    for name, tensor in tensors.items():
        if not is_aligned(tensor):
            raise UnsupportedError(
                f"on a GPU every row of {name} must start on a multiple of {VECTOR} elements, "
                f"but its offset is {tensor.storage_offset()} and its strides are {tensor.stride()}"
            )


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or a copy of it that kernels can move in vectors."""
    if tensor.data_ptr() % (VECTOR * tensor.itemsize) == 0 and (tensor.is_contiguous() or is_aligned(tensor)):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def follow_autocast(x: torch.Tensor) -> torch.Tensor:
    """Casts as torch's own attention and `Linear` do, for the layers that stand in for those."""
    follows = isinstance(x, torch.Tensor) and x.dtype != torch.float64 and (x.is_cuda or x.is_cpu)
    return x.to(torch.get_autocast_dtype(x.device.type)) if follows and torch.is_autocast_enabled(x.device.type) else x
