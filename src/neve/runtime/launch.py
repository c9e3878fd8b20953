"""Finds the compiled function for a call on a GPU."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from neve.build.kernel import Constant, Kernel
from neve.build.target import choose_target
from neve.runtime.card import Card, describe_card


class Launch(NamedTuple):
    function: Callable[..., None]
    sm_count: int


@functools.cache
def find_launch(kernel: Kernel, device: int, /, **variant: Constant) -> Launch:
    """The export that bears the kernel's name. The environment is read on a variant's first call only."""
    gpu = torch.cuda.get_device_properties(device)
    target = choose_target((gpu.major, gpu.minor), kernel.archs)
    return Launch(kernel.load_for(target, variant)[kernel.name], gpu.multi_processor_count)


@functools.cache
def find_card(device: int) -> Card:
    gpu = torch.cuda.get_device_properties(device)
    return describe_card(choose_target((gpu.major, gpu.minor)), gpu.multi_processor_count)


@functools.cache
def find_served_card(kernel: Kernel, device: int, /, **variant: Constant) -> Card:
    gpu = torch.cuda.get_device_properties(device)
    return describe_card(
        kernel.served_target(choose_target((gpu.major, gpu.minor)), variant), gpu.multi_processor_count
    )


def only_variant(kernel: Kernel) -> Callable[..., Callable[..., None]]:
    """An `Operator`'s `find`, for a kernel that has no constants."""
    return lambda first, *_: find_launch(kernel, first.get_device()).function
