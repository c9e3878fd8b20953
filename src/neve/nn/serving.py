"""Puts a forward of neve's before the own forward of another library's layer.

The layer gets a subclass of the same name, and not a `forward` attribute. So it holds no reference to itself, which
would keep its weights alive, and its copies run on their own weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neve.runtime.torch_private import is_eager

Forward = Callable[..., Any]
"""Takes the layer and its arguments, and returns `NotImplemented` to leave the call to the layer. It can be pickled."""

_ATTRIBUTE = "_neve_forward"
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def serve(layer: torch.nn.Module, forward: Forward | None) -> None:
    """With None the layer is as it was before."""
    if forward is None:
        layer.__class__ = own_class(layer)
        vars(layer).pop(_ATTRIBUTE, None)
    else:
        layer.__class__ = _serving_class(own_class(layer), own_class(layer).forward)
        vars(layer)[_ATTRIBUTE] = forward


def served_forward(layer: torch.nn.Module) -> Forward | None:
    """None too if the class's own forward has been replaced since the layer was recognised."""
    forward = vars(layer).get(_ATTRIBUTE)
    serving: Any = type(layer)
    return forward if forward is not None and serving.forward.__wrapped__ is serving._own_class.forward else None


def own_class(layer: torch.nn.Module) -> Any:
    return vars(type(layer)).get("_own_class", type(layer))


def are_for_inference(x: Any, *others: Tensor | None) -> bool:
    """Whether these are plain tensors of one dtype that need no gradient, and autocast leaves them as they are."""
    if type(x) not in _PLAIN_TYPES or x.dtype not in _DTYPES or not (x.is_cuda or x.is_cpu):
        return False
    present = [other for other in others if other is not None]
    if any(type(other) not in _PLAIN_TYPES or other.dtype != x.dtype or other.device != x.device for other in present):
        return False
    return not (needs_gradients(x, *present) or torch.is_autocast_enabled(x.device.type))


def needs_gradients(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values)


@functools.cache
def _serving_class(base: Any, own_forward: Any) -> Any:
    @functools.wraps(own_forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        # A compiler fuses such layers by itself, and other tracers expect the layer's own operators.
        ours = served_forward(self) if is_eager() else None
        result = NotImplemented if ours is None else ours(self, *arguments, **options)
        return super(serving, self).forward(*arguments, **options) if result is NotImplemented else result

    def reduce(self: Any, protocol: int) -> Any:
        return _new_layer, (base,), self.__getstate__()

    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {**names, "_own_class": base, "forward": forward, "__reduce_ex__": reduce}
    serving: Any = type(base)(base.__name__, (base,), members)
    return serving


def _new_layer(base: Any) -> Any:
    """pickle would look the subclass up by its name, and find the other."""
    return object.__new__(_serving_class(base, base.forward))
