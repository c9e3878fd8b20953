"""Registers ops with torch, which lets torch.compile trace them."""

from collections.abc import Callable
from typing import Any, cast

import torch

from neve.runtime.torch_private import pin_offset

# Not `custom_op`, which costs three times as much per call.
_LIBRARY = torch.library.Library("neve", "FRAGMENT")


def define_op(name: str, arguments: str, run: Callable[..., None], written: tuple[int, ...]) -> Callable[..., None]:
    """A private op that writes the arguments at the positions `written`, and returns nothing."""
    _LIBRARY.define(f"{name}({arguments}) -> ()")
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run, key)
    # A call that needs a gradient never reaches the op, so autograd's slow fallback has nothing to do.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")

    def fake(*values: Any) -> None:
        for position in written:
            if values[position] is not None:
                pin_offset(values[position])

    op = getattr(torch.ops.neve, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return cast(Callable[..., None], op)


def define_functional_op(
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any],
    save: Callable[..., None] | None = None,
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A private op that returns its results, which autograd needs."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.neve, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)
    return cast(Callable[..., tuple[torch.Tensor, ...]], op)
