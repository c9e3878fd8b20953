"""The masks that transformers makes for a model whose attention is neve's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import masking_utils

from neve.build.errors import UnsupportedError
from neve.transformers.decoding.pages import Pages, StepOffset


class Visibility(NamedTuple):
    """Which keys a query sees, in the terms of `neve.attention`."""

    causal: bool = False
    window_left: int | None = None
    mask: Tensor | None = None

    def narrowed(self, other: Tensor) -> "Visibility":
        """Returns this visibility with a bool or an additive mask laid over it."""
        if self.mask is None:
            return self._replace(mask=other)
        if self.mask.dtype == other.dtype == torch.bool:
            return self._replace(mask=self.mask & other)
        shown, bias = (self.mask, other) if self.mask.dtype == torch.bool else (other, self.mask)
        return self._replace(mask=bias.where(shown, -torch.inf) if shown.dtype == torch.bool else bias + shown)

    def as_one_mask(self, queries: int, keys: int, device: torch.device) -> Tensor:
        ahead = torch.arange(keys, device=device) - torch.arange(keys - queries, keys, device=device)[:, None]
        band = ahead <= (0 if self.causal else keys)
        whole = self.narrowed(band if self.window_left is None else band & (ahead >= -self.window_left)).mask
        assert whole is not None
        return whole


class LazyMask(Tensor):
    """The additive `[batch, 1, queries, keys]` mask of eager attention, which is only built if the model uses it.

    Most models hand their mask straight to the attention function, which reads `visibility`: for padding and windows
    that is linear in the keys. Others add the mask to their own scores, or edit it first, and get eager's.
    """

    visibility: Visibility
    built: Tensor | None
    packing: tuple[Tensor, Any] | None
    """The position ids that a layer last looked at, and the packed samples that it found in them."""

    def hides_only_padding(self) -> bool:
        """Apart from later keys, and those behind a window."""
        return self.built is None and self.visibility.causal

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function not in _METADATA:
                args, kwargs = pytree.tree_map_only(LazyMask, _build, (args, kwargs))
            return function(*args, **(kwargs or {}))


class StepMask(LazyMask):
    """A causal mask in a step of decoding, where the cache's pages say which keys there are."""

    pages: dict[int, Pages] | None
    """None for a mask that pages cannot express, which is no obstacle unless a layer uses it."""
    window: int | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """q is `[batch, heads, head dim]`, and k and v `[batch, capacity, heads, head dim]`."""
        if self.pages is None:
            raise UnsupportedError("its mask is more than causal")
        if k.shape[1] not in self.pages or v.shape[1] != k.shape[1]:
            raise UnsupportedError("a layer attends to other keys than its cache's")
        return self.pages[k.shape[1]].attend(q, k, v, self.window, **options)


_METADATA = (
    Tensor.dim, Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")),
)  # fmt: skip


def _build(lazy: LazyMask) -> Tensor:
    if isinstance(lazy, StepMask):
        raise UnsupportedError("the model reads its own mask")
    if lazy.built is None:
        shown = lazy.visibility.as_one_mask(lazy.shape[2], lazy.shape[3], lazy.device).expand(lazy.shape)
        zeros = torch.zeros(lazy.shape, dtype=lazy.dtype, device=lazy.device)
        lazy.built = zeros.masked_fill_(~shown, torch.finfo(lazy.dtype).min)
    return lazy.built


def make_mask(
    *, batch_size: int, q_length: int, kv_length: int, dtype: torch.dtype = torch.float32, device: Any = "cpu",
    **arguments: Any,
) -> Tensor:  # fmt: skip
    """Takes the arguments of transformers' mask functions."""
    placeholder = torch.empty((), dtype=dtype, device=device).expand(batch_size, 1, q_length, kv_length)
    if isinstance(offset := arguments.get("kv_offset"), StepOffset):
        in_step = placeholder.as_subclass(StepMask)
        is_causal = arguments.get("attention_mask") is None and _is_causal(**arguments)
        in_step.pages, in_step.window = offset.pages if is_causal else None, arguments.get("local_size")
        return in_step
    lazy = placeholder.as_subclass(LazyMask)
    lazy.visibility = _find_visibility(batch_size, q_length, kv_length, device=device, **arguments)
    lazy.built = lazy.packing = None
    # `generate` passes the masks of a static cache into compiled code, which takes only a plain tensor.
    q_offset, is_skippable = arguments.get("q_offset", 0), arguments.get("allow_is_causal_skip", True)
    is_causal = arguments["mask_function"] is not masking_utils.bidirectional_mask_function
    is_static = isinstance(q_offset, Tensor) or (is_causal and q_length == 1 and not is_skippable)
    return _build(lazy) if is_static else lazy


def _is_causal(
    mask_function: Any, local_size: int | None = None, allow_is_causal_skip: bool = False, config: Any = None,
    **others: Any,
) -> bool:  # fmt: skip
    """Whether the mask is a causal one, with a sliding window if `local_size` is set."""
    # A skip is allowed only where nothing is laid over the causal mask but a window or chunks.
    slides = getattr(config, "sliding_window", None) == local_size != getattr(config, "attention_chunk_size", None)
    return mask_function is masking_utils.causal_mask_function or bool(allow_is_causal_skip and local_size and slides)


def _find_visibility(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | None = None,
    q_offset: Any = 0,
    kv_offset: int = 0,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    **others: Any,
) -> Visibility:
    padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    shown_keys = None if padded is None else padded[:, None, None, kv_offset : kv_offset + kv_length]
    if mask_function is masking_utils.bidirectional_mask_function:
        return Visibility(mask=shown_keys)

    # A static cache keeps its length in a tensor.
    ends_together = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if ends_together and _is_causal(mask_function, local_size, allow_is_causal_skip, config):
        return Visibility(True, None if local_size is None else local_size - 1, shown_keys)

    whole = masking_utils.sdpa_mask(
        batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
        mask_function=mask_function, attention_mask=attention_mask, allow_is_causal_skip=False, **others,
    )  # fmt: skip
    return Visibility(mask=whole)
