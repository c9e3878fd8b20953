"""Makes stray reads and writes visible."""

import contextlib

import pytest
import torch

# NaN in float32, both 16-bit formats and both FP8 formats; -1 in an index.
POISON = 0xFF


def poisoned(shape, dtype, device):
    return (
        torch.full((torch.Size(shape).numel() * dtype.itemsize,), POISON, dtype=torch.uint8, device=device)
        .view(dtype)
        .view(shape)
    )


def as_bytes(tensor):
    tensor = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor  # A copy would make its poison 1.
    return tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    if isinstance(actual, torch.Tensor):
        actual, expected = [actual], [expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        differing = (as_bytes(ours).cpu() != as_bytes(theirs).cpu()).sum().item()
        assert differing == 0, f"{differing} bytes differ"


class Embedded:
    """A copy of a tensor as a strided view, with poison around it and between its rows."""

    def __init__(self, tensor, *, margin=8):
        shape = [size + 2 for size in tensor.shape[:-1]] + [size + 2 * margin for size in tensor.shape[-1:]]
        self._inner = (*[slice(1, -1)] * (tensor.dim() - 1), slice(margin, -margin))[: tensor.dim()]
        if tensor.dim() == 1:
            shape, self._inner = [*shape, 3], (*self._inner, 1)
        self._buffer = poisoned(shape, tensor.dtype, tensor.device)
        self.view = self._buffer[self._inner].copy_(tensor)

    def assert_guards_intact(self):
        guards = as_bytes(self._buffer).view(*self._buffer.shape, self._buffer.itemsize)
        guards[self._inner] = POISON
        assert (guards == POISON).all(), "memory outside the view was written"


@contextlib.contextmanager
def poisoned_allocations():
    """Outputs and scratch start as NaN: in deterministic mode torch fills what it allocates."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def needs_gpu_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def with_peak_bytes(call):
    """The result, and the most that the call asked for at once: the allocator may hand out a larger cached block."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return call(), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
