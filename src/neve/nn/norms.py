"""Recognises another library's RMSNorm layers by trying them, and runs them on neve."""

import copy
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import neve
from neve.nn.serving import are_for_inference, own_class

_WIDTH_WITHOUT_WEIGHT = 96


@dataclass(frozen=True)
class Norm:
    """The forward of a layer that is `rms_norm`, or with a `kind` of gate `gated_rms_norm`."""

    eps_name: str
    weight_offset: float = 0.0
    kind: str | None = None
    gate_first: bool = False
    group_size: int | None = None

    def __str__(self) -> str:
        return "gated_rms_norm" if self.kind else "rms_norm"

    def __call__(self, layer: Any, *tensors: Any, **options: Any) -> Any:
        weight = layer._parameters.get("weight")
        if options or len(tensors) != 1 + bool(self.kind) or any(x is None for x in tensors):
            return NotImplemented
        if not are_for_inference(*tensors, weight) or (weight is None and hasattr(layer, "weight")):
            return NotImplemented
        x = tensors[0]
        if not 2 <= x.dim() <= 4 or any(own.shape != x.shape or own.stride(-1) != 1 for own in tensors):
            return NotImplemented
        if weight is not None and x.shape[-1] != len(weight):
            return NotImplemented
        # The model may take views of the result that rely on its having the input's strides.
        return self.apply(layer, tensors, None if x.is_contiguous() else torch.empty_like(x))

    def options(self, layer: Any) -> dict[str, Any]:
        return {"eps": getattr(layer, self.eps_name), "weight_offset": self.weight_offset}

    def apply(self, layer: Any, tensors: tuple[Tensor, ...], out: Tensor | None = None) -> Tensor:
        weight, options = layer._parameters.get("weight"), self.options(layer)
        if self.kind is None:
            normalized: Tensor = neve.rms_norm(tensors[0], weight, **options, out=out)
            return normalized
        options |= {"kind": self.kind, "gate_first": self.gate_first, "group_size": self.group_size}
        gated: Tensor = neve.gated_rms_norm(tensors[0], tensors[1], weight, **options, out=out)
        return gated


@torch.no_grad()
def recognize_norm(layer: torch.nn.Module) -> Norm:
    """Tries a copy with random weights on rows that are small enough to show eps, and large enough to show a clamp.

    Raises:
        UnsupportedError: with the reason, if it is none of neve's norms.
    """
    parameters = dict(layer.named_parameters())
    if set(parameters) - {"weight"} or any(True for _ in itertools.chain(layer.buffers(), layer.children())):
        raise neve.UnsupportedError("it holds more than an RMSNorm's weight")
    if parameters and parameters["weight"].dim() != 1:
        raise neve.UnsupportedError("its weight is no vector")
    width = len(parameters["weight"]) if parameters else _WIDTH_WITHOUT_WEIGHT
    draws = torch.randn(3, 2, 5, width, device="cpu", dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    sizes = torch.logspace(-5, 3, 5, device="cpu", dtype=torch.float32)[:, None]
    tensors = ((draws[0] + 0.5) * sizes, 3 * draws[1])[: _count_inputs(layer)]

    def twin(dtype: torch.dtype, training: bool) -> Any:
        twin = copy.copy(layer)
        twin._parameters = layer._parameters | dict.fromkeys(parameters, torch.nn.Parameter(draws[2, 0, 0].to(dtype)))
        twin.training = training
        return twin

    forward = own_class(layer).forward
    try:
        # Some layers take channels first if there are more dimensions.
        results = [
            forward(twin(torch.float32, training), *(x.reshape(*rows, width).clone() for x in tensors)).view_as(
                draws[0]
            )
            for training, rows in ((False, (10,)), (False, (1, 2, 5)), (False, (2, 5)), (True, (2, 5)))
        ]
        keeps_dtype = forward(twin(torch.bfloat16, False), *map(Tensor.bfloat16, tensors)).dtype == torch.bfloat16
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        raise neve.UnsupportedError("it does not take plain rows") from None
    for norm in _candidates(layer, width, len(tensors) == 2) if keeps_dtype else ():
        ours = norm.apply(twin(torch.float32, False), tensors)
        largest = ours.abs().amax(-1, keepdim=True)
        if all(((own - ours).abs() <= 1e-5 * largest).all() for own in results):
            return norm
    raise neve.UnsupportedError("it is no RMSNorm")


def _count_inputs(layer: torch.nn.Module) -> int:
    parameters = inspect.signature(own_class(layer).forward).parameters.values()
    return sum(parameter.kind == parameter.POSITIONAL_OR_KEYWORD for parameter in parameters) - 1


def _candidates(layer: torch.nn.Module, width: int, is_gated: bool) -> Iterator[Norm]:
    names = [name for name, value in vars(layer).items() if "eps" in name and isinstance(value, float) and value >= 0]
    offsets = (0.0, 1.0) if any(True for _ in layer.parameters()) else (0.0,)
    if not is_gated:
        return itertools.starmap(Norm, itertools.product(names, offsets))
    group = getattr(layer, "group_size", None)
    groups = (None, group) if isinstance(group, int) and group > 0 and width % group == 0 else (None,)
    return itertools.starmap(Norm, itertools.product(names, offsets, ("silu", "sigmoid"), (False, True), groups))
