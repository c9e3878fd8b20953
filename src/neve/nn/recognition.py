"""Finds out what another library's layer does. What cannot be known for certain is reported, never guessed."""

import functools
import inspect
import itertools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neve.build.errors import UnsupportedError
from neve.nn.experts import Activation
from neve.nn.serving import own_class
from neve.ops.moe.moe import moe
from neve.ops.rows.activation import KINDS, activation

# Methods that build or rearrange a module, and that no call of it runs.
_PREPARES = re.compile("init|reset|tie_|embeddings|fuse_projections")


def reads_weight(model: torch.nn.Module, name: str) -> bool:
    """Whether a module above the layer uses its weight as a tensor, which a quantised one is not."""
    parts = name.split(".")
    for depth in range(len(parts)):
        path = re.escape(".".join(["self", *parts[depth:], "weight"]))
        owner = own_class(model.get_submodule(".".join(parts[:depth])))
        source = _source_of_calls(owner)
        if re.search(rf"{path}\b(?!\.(dtype|device|shape)\b|, torch\.Tensor\))", source):
            return True
    return False


@functools.cache
def _source_of_calls(module_class: type) -> str:
    """The methods that may run after the module is built."""
    methods = inspect.getmembers(module_class, inspect.isfunction)
    sources = []
    for name, method in methods:
        if name == "forward" or not (hasattr(torch.nn.Module, name) or _PREPARES.search(name)):
            try:
                sources.append(inspect.getsource(method))
            except (OSError, TypeError):
                continue
    return "\n".join(sources)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it has the form that transformers' `experts_implementation` gives a layer of experts."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


class Experts(NamedTuple):
    """A layer of transformers' experts."""

    module: Any
    activation: Activation

    @classmethod
    def of(cls, module: Any) -> "Experts":
        """Raises `UnsupportedError` with the reason, if `moe` does not compute what it does."""
        if getattr(module, "has_post_expert_norm", False):
            raise UnsupportedError("its experts end in a norm")
        experts = cls(module, _find_activation(module))
        known = {*experts.names, *(f"{name}_bias" for name in experts.names)}
        if others := [name for name, _ in module.named_parameters() if name not in known]:
            raise UnsupportedError(f"it has other parameters than its experts' ({', '.join(others)})")
        return experts

    @property
    def names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.module.has_gate else "up_proj", "down_proj"

    def weight(self, name: str) -> Tensor:
        """`[experts, N, K]`"""
        weight: Tensor = getattr(self.module, name)
        return weight.mT if self.module.is_transposed else weight

    def bias(self, name: str) -> Tensor | None:
        return getattr(self.module, f"{name}_bias") if self.module.has_bias else None

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        """`moe`, with any more of its keywords."""
        up, down = self.names
        options |= {"up_bias": self.bias(up), "down_bias": self.bias(down), **self.activation._asdict()}
        return moe(x, self.weight(up), self.weight(down), weights, ids, **options)


def find_activation_kind(function: Any) -> str:
    """Raises `UnsupportedError` if the function of one tensor is none of `activation`'s kinds."""
    holder: Any = torch.nn.Module()
    holder.has_gate, holder.act_fn = False, function
    return _find_activation(holder).activation


@torch.no_grad()
def _find_activation(module: Any) -> Activation:
    """Tries neve's activations on values that tell them all apart, some of which lie beyond any limit."""
    if any(True for child in module.children() for _ in child.parameters()):
        raise UnsupportedError("its activation has parameters")
    gated, sizes = module.has_gate, torch.logspace(-2, 4, 32, dtype=torch.float64, device="cpu")
    values = torch.cat([sizes, -sizes])
    x = values[torch.rand(64, 64, device="cpu", generator=torch.Generator().manual_seed(0)).argsort()]
    try:
        theirs = (module._apply_gate(x.clone()) if gated else module.act_fn(x.clone())).double()
    except (AttributeError, RuntimeError, TypeError) as error:
        raise UnsupportedError(f"its activation cannot be tried by itself: {error}") from error
    limits = [value for name, value in vars(module).items() if "limit" in name and isinstance(value, int | float)]
    for kind, interleaved, limit in itertools.product(KINDS, (False, True)[: 1 + gated], (None, *limits * gated)):
        if (gated or kind != "gpt_oss") and (limit is None or 0 < limit < torch.inf):
            ours = activation(x, kind, gated=gated, interleaved=interleaved, limit=limit)
            if ours.shape == theirs.shape and _agree(ours, theirs, x.abs().amax() if gated else 1):
                return Activation(kind, gated, interleaved, limit)
    raise UnsupportedError("its activation is none of neve's")


def _agree(ours: Tensor, theirs: Tensor, largest_factor: Tensor | float) -> bool:
    return bool(((ours - theirs).abs() <= 1e-5 * theirs.abs() + 1e-7 * largest_factor).all())
