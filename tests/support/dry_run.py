"""Sends CPU tensors down the GPU's route, for any GPU, and records each launch instead of making it."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from neve.build import Kernel
from neve.runtime import exports, tensors
from neve.runtime.operator import forget_signatures

# What neve/ffi.h takes for each type of parameter.
_PYTHON_TYPES = {"Tensor": (torch.Tensor, type(None)), "int64_t": int, "bool": bool, "double": (int, float)}


class Launched(NamedTuple):
    kernel: Kernel
    variant: dict
    arguments: dict
    """By the names of the launcher's parameters."""

    def described(self):
        """Without what differs between two equal calls, which is the tensors' addresses."""
        layouts = {
            name: (x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x
            for name, x in self.arguments.items()
        }
        return self.kernel.label(self.variant), layouts


@contextlib.contextmanager
def dry_run(gpu):
    """Yields the list of launches. A kernel whose steps ask C++ for its tiles or its sizes is compiled."""
    launches = []

    def load_launcher(kernel, _, /, **variant):
        assert variant in kernel.variants, f"there is no {kernel.label(variant)}"

        def launch(*values):
            arguments = dict(zip(exports.parameters(kernel), values, strict=True))
            for name, kind in exports.parameters(kernel).items():
                assert isinstance(arguments[name], _PYTHON_TYPES[kind]), f"{kernel.name} takes {kind} {name}"
            launches.append(Launched(kernel, variant, arguments))

        return launch

    with (
        mock.patch.object(tensors, "find_gpu", lambda _: gpu),
        mock.patch.object(exports, "load_launcher", load_launcher),
    ):
        forget_signatures()
        try:
            yield launches
        finally:
            forget_signatures()


def shares_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
