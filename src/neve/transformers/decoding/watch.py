"""A graph runs no Python, so it stands for a model only while that has no hooks and keeps its layers and weights."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

import neve
from neve.nn.weights import QuantizedWeights

_KNOWN_PACKAGES = ("transformers.", "torch.nn.modules.", "neve.")


class Watch:
    """Raises `UnsupportedError` with the reason, if the decoder has Python code that a graph might not stand for."""

    def __init__(self, decoder: torch.nn.Module) -> None:
        layers = list(decoder.modules())
        self._hooks: list[Any] = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        for layer in layers[1:]:
            if not type(layer).__module__.startswith(_KNOWN_PACKAGES) or "forward" in vars(layer):
                raise neve.UnsupportedError(f"its {type(layer).__name__} runs code that is not transformers'")
            self._hooks += layer._forward_hooks, layer._forward_pre_hooks
        # transformers leaves hooks behind once it has been asked for hidden states. They do nothing in other calls.
        for hook in itertools.chain.from_iterable(hooks.values() for hooks in self._hooks):
            if getattr(hook, "__name__", None) != "output_capturing_hook":
                raise neve.UnsupportedError("its layers have hooks")
        self._hook_count = sum(map(len, self._hooks))
        self._tables: list[Any] = [x for own in layers for x in (own._modules, own._parameters, own._buffers) if x]
        self._members = self._list_members()
        self._tensors = [x for x in self._members if isinstance(x, Tensor)]
        if any(type(x) not in (Tensor, torch.nn.Parameter) for x in self._tensors):
            raise neve.UnsupportedError("its weights are not plain tensors")
        if len({x.device for x in self._tensors if x.numel()}) > 1:
            raise neve.UnsupportedError("it is on several devices")
        # Fused layers hold copies of these.
        self._scales = [
            own.scale for own in layers if isinstance(own, QuantizedWeights) and not own.scale.is_inference()
        ]
        self._places: list[int] = []

    def start(self) -> None:
        self._places = self._list_places()

    def sees_no_change(self) -> bool:
        members = self._list_members()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            return False
        return sum(map(len, self._hooks)) == self._hook_count and self._list_places() == self._places

    def _list_members(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))

    def _list_places(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *(scale._version for scale in self._scales)]
