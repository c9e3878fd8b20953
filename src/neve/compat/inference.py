"""Lets the peers' inference functions take tensors that require gradients, such as a module's weights.

The peers ignore that, and so cut the graph without a word. Here the forward pass works, and a backward pass raises.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from neve.build.errors import UnsupportedError
from neve.compat.aliases import explain_absent_names, with_submodules

F = TypeVar("F", bound=Callable[..., Any])


def finish_package(name: str) -> None:
    """Makes each public function and `run` method of an adapter `for_inference`, and explains its absent names."""
    for module in with_submodules(sys.modules[name]):
        explain_absent_names(module)
        for key, value in list(vars(module).items()):
            if key.startswith("_") or not getattr(value, "__module__", "").startswith(name):
                continue
            if inspect.isfunction(value):
                setattr(module, key, for_inference(value))
            elif inspect.isclass(value) and "run" in vars(value):
                value.run = for_inference(value.run)  # type: ignore[attr-defined]


@functools.cache
def for_inference(function: F) -> F:
    if hasattr(function, "is_for_inference"):
        return function

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return function(*arguments, **options)
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, Tensor) and not x.is_inference()]
        if not (sources := [x for x in tensors if x.requires_grad]):
            return function(*arguments, **options)
        versions = [x._version for x in tensors]
        with torch.no_grad():
            results = function(*arguments, **options)

        def marked(x: Tensor) -> Tensor:
            if not x.is_floating_point() or (x.requires_grad and x.is_leaf):
                return x
            others = [source for source in sources if source is not x]
            result: Tensor = _NoBackward.apply(x, function.__name__, *others)  # type: ignore[no-untyped-call]
            return result

        for x, version in zip(tensors, versions, strict=True):
            if x._version != version and x.requires_grad:
                marked(x)
        # A new result may be a view made without gradients, which autograd refuses to give a history.
        return tree_map_only(Tensor, lambda x: marked(x if any(x is y for y in tensors) else x.detach()), results)

    vars(call)["is_for_inference"] = True
    return call  # type: ignore[return-value]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.function_name = name
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError(f"{ctx.function_name} has no gradient")
