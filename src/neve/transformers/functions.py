"""Replaces the functions that a layer calls by their names in its file: RoPE, and those of the recurrent layers.

transformers' registry for them needs the `kernels` package and would change every model of the process. Here the
layer runs a copy of its forward that looks those names up elsewhere.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import neve
from neve.compat import causal_conv1d
from neve.compat.fla.ops import gated_delta_rule, kda
from neve.compat.mamba_ssm.ops.triton import selective_state_update, ssd_combined
from neve.nn.serving import needs_gradients, own_class
from neve.transformers import rope
from neve.transformers.references import is_from_transformers

# transformers hands these calls to fla, causal-conv1d and mamba-ssm where they are installed.
RECURRENT: dict[str, tuple[str, Callable[..., Any]]] = {
    "causal_conv1d_fn": ("causal_conv_", causal_conv1d.causal_conv1d_fn),
    "causal_conv1d_update": ("causal_conv_", causal_conv1d.causal_conv1d_update),
    "torch_chunk_gated_delta_rule": ("gated_delta_rule_", gated_delta_rule.chunk_gated_delta_rule),
    "torch_recurrent_gated_delta_rule": ("gated_delta_rule_", gated_delta_rule.fused_recurrent_gated_delta_rule),
    "chunk_kimi_delta_attention": ("gated_delta_rule_", kda.chunk_kda),
    "recurrent_kimi_delta_attention": ("gated_delta_rule_", kda.fused_recurrent_kda),
    "mamba2_chunk_scan": ("selective_scan_", ssd_combined.mamba_chunk_scan_combined),
    "mamba2_selective_state_update": ("selective_scan_", selective_state_update.selective_state_update),
}


@dataclass(frozen=True)
class OwnForward:
    """A layer's own forward, with neve's functions."""

    rope: rope.Rope | None

    def __call__(self, layer: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        return _rebound(own_class(layer).forward, self.rope)(layer, *arguments, **options)


class _Globals(dict[str, Any]):
    """The names that are replaced. All others are looked up in the file as it is now."""

    def __init__(self, file: dict[str, Any]) -> None:
        super().__init__(__name__=file["__name__"])
        self._file = file

    def __missing__(self, name: str) -> Any:
        return self._file[name]


@functools.cache
def names_used(function: Any) -> frozenset[str]:
    """What a function of transformers' takes from its file, itself or through the helpers there."""
    if not is_from_transformers(function):
        return frozenset()
    function = inspect.unwrap(function)
    found = frozenset(function.__globals__.keys() & function.__code__.co_names)
    return found.union(*(names_used(helper) for _, helper in _helpers(function)))


def own_rotation(layer: torch.nn.Module) -> Any:
    """The RoPE function in the layer's file, unless somebody has replaced it."""
    function = inspect.unwrap(own_class(layer).forward).__globals__.get(rope.FUNCTION)
    return function if _is_unpatched(function) else None


def _is_unpatched(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("transformers.")


def _helpers(function: Any) -> Iterator[tuple[str, Any]]:
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, torch.nn.Module):  # Where `kernels` is installed, it makes layers of some functions.
            value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        if inspect.isfunction(value) and value.__module__ == function.__module__ and name != function.__name__:
            yield name, value


@functools.cache
def _rebound(function: Any, rotation: rope.Rope | None) -> Any:
    names, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = types.CellType(_rebound(wrapped, rotation))
        cells = cells and tuple(inner if cell.cell_contents is wrapped else cell for cell in cells)
    else:
        ours = {name: _rebound(own, None) for name, own in _helpers(function) if RECURRENT.keys() & names_used(own)}
        ours |= {name: _as_recurrent(RECURRENT[name][1]) for name in RECURRENT.keys() & names_used(function)}
        ours |= {rope.FUNCTION: rotation} if rotation else {}
        names = _Globals(function.__globals__)
        names.update({name: _before(own, function.__globals__, name) for name, own in ours.items()})
    rebound = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def _before(ours: Callable[..., Any], file: dict[str, Any], name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        result = ours(*arguments, **options) if _is_unpatched(file[name]) else NotImplemented
        return file[name](*arguments, **options) if result is NotImplemented else result

    return call


def _as_recurrent(adapter: Callable[..., Any]) -> Callable[..., Any]:
    """Like transformers, it drops the keywords that the model passes on to every layer."""
    known = inspect.signature(adapter).parameters.keys()

    def call(x: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if needs_gradients(x, *arguments, *options.values()) or torch.is_autocast_enabled(x.device.type):
            return NotImplemented
        if options.get("dilation", 1) != 1:
            return NotImplemented
        try:
            return adapter(x, *arguments, **{name: value for name, value in options.items() if name in known})
        except (neve.UnsupportedError, TypeError, ValueError):  # Each is raised before a state changes.
            return NotImplemented

    return call
