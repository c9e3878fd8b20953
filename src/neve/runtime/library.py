"""Registers operators with torch, which lets torch.compile trace them."""

from collections.abc import Callable
from typing import Any, cast

import torch

# Not `custom_op`, which costs three times as much per call.
_LIBRARY = torch.library.Library("neve", "FRAGMENT")


def define_op(schema: str, *, cpu: Callable[..., None], cuda: Callable[..., None]) -> Callable[..., None]:
    """A private op that writes its outputs and returns nothing. Its public function checks and allocates."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, cpu, "CPU")
    _LIBRARY.impl(name, cuda, "CUDA")
    op = getattr(torch.ops.neve, name).default
    written = [position for position, argument in enumerate(op._schema.arguments) if argument.is_write]

    def fake(*arguments: Any) -> None:
        for position in written:
            if arguments[position] is not None:
                _pin_offset(arguments[position])

    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return cast(Callable[..., None], op)


def define_functional_op(
    schema: str, *, run: Callable[..., Any], fake: Callable[..., Any], backward: Callable[..., Any],
    save: Callable[..., None] | None = None,
) -> Callable[..., tuple[torch.Tensor, ...]]:  # fmt: skip
    """A private op that returns its results, which autograd needs."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.neve, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)
    return cast(Callable[..., tuple[torch.Tensor, ...]], op)


def _pin_offset(view: torch.Tensor) -> None:
    """Makes constants of the sizes that a view's offset depends on.

    Inductor hands an op a written view at offset 0 if its offset is symbolic: with `pool[layer, 0]` and
    `pool[layer, 1]` for caches, V would overwrite another layer's K, and nothing would fail.
    """
    offset = view.storage_offset()
    if isinstance(offset, torch.SymInt):
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)
