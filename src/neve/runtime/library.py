"""Registers operators with torch, which lets torch.compile trace them."""

from collections.abc import Callable

import torch

# Not `custom_op`, which costs three times as much per call.
_LIBRARY = torch.library.Library("neve", "FRAGMENT")


def define_op(schema: str, *, cpu: Callable[..., None], cuda: Callable[..., None]) -> Callable[..., None]:
    """A private op that writes its outputs and returns nothing. Its public function checks and allocates."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, cpu, "CPU")
    _LIBRARY.impl(name, cuda, "CUDA")
    torch.library.register_fake(f"neve::{name}", lambda *arguments: None, lib=_LIBRARY)
    op: Callable[..., None] = getattr(torch.ops.neve, name).default
    return op
