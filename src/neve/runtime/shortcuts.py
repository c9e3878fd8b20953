"""Small kernels take less time than their checks, so an eager call whose signature has passed before skips them."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")

_MOST_SIGNATURES = 4096
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_compiling, _dispatch_modes = torch.compiler.is_dynamo_compiling, torch._C._len_torch_dispatch_stack
_is_grad_enabled, _is_deterministic = torch.is_grad_enabled, torch._C._get_deterministic_algorithms
_is_transformed = torch._C._are_functorch_transforms_active
# What Inductor's code calls, at a third of the cost of `torch.empty`. It fills nothing in deterministic mode.
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def is_eager() -> bool:
    """Whether nothing watches the ops that torch dispatches."""
    return not (_is_compiling() or _dispatch_modes() or _is_transformed())


def are_plain(given: Iterable[Any]) -> bool:
    return all(x is None or (type(x) in _PLAIN_TYPES and torch._C._has_storage(x)) for x in given)


class Shortcuts(Generic[T]):
    def __init__(self) -> None:
        self._known: dict[object, tuple[int, T]] = {}

    def find(self, given: Iterable[Any], options: object) -> tuple[object, T | None]:
        """The call's signature, or None if it must go through the dispatcher; and what was kept for it."""
        if not is_eager() or _is_deterministic():
            return None, None
        parts: list[Any] = [options, _is_grad_enabled()]
        try:
            for position, x in enumerate(given):
                if x is not None:
                    parts += position, x.shape, x.stride(), x.dtype, x.device, x.requires_grad, type(x)
            known = self._known.get(signature := tuple(parts))
        except (AttributeError, TypeError):  # The checks will say what is wrong, if anything is.
            return None, None
        return signature, known[1] if known and known[0] == torch._C._cuda_getDevice() else None

    @staticmethod
    def admits(signature: object, first: torch.Tensor, given: Iterable[Any]) -> bool:
        return signature is not None and first.is_cuda and are_plain(given)

    def keep(self, signature: object, device: int, shortcut: T) -> None:
        if len(self._known) >= _MOST_SIGNATURES:
            self._known.clear()
        self._known[signature] = device, shortcut
