"""Moves the keys and values of a `DynamicCache` into buffers with room, in which a CUDA graph can append to them."""

import copy
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

import neve
from neve.transformers.decoding.pages import PAGE_SIZE, Pages, StepOffset

_LAYER_TYPES = {
    getattr(cache_utils, name, None)
    for name in (
        "DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer",
    )
}  # fmt: skip
# When the room is used up the keys move again, and a new graph is recorded. That takes as long as a few steps.
MOST_ROOM, _LEAST_ROOM, _ROOM_BYTES = 512, 32, 1 << 30


def has_ordinary_layers(cache: Any) -> bool:
    return all(type(layer) in _LAYER_TYPES and not getattr(layer, "record_past", False) for layer in cache.layers)


def is_ordinary(cache: Any) -> bool:
    """Whether it holds nothing but keys, values and recurrent states, all of which a step updates as it would."""
    if type(cache) is not cache_utils.DynamicCache or cache.offloading or not has_ordinary_layers(cache):
        return False
    return any(isinstance(x, Tensor) and x.numel() for x in contents(cache.layers))


def contents(layers: list[Any]) -> list[Any]:
    """The objects of which one is replaced by whatever reorders, crops, resets or extends a cache."""
    found: list[Any] = []
    for layer in layers:
        fields = vars(layer)
        found += layer, fields.get("keys"), fields.get("values"), fields.get("record_past")
        if "conv_states" in fields:
            for name in ("conv_states", "recurrent_states", "has_previous_state"):
                found += fields[name].values()
    return found


class Buffers(NamedTuple):
    """One layer's, `[batch, capacity, heads, head dim]`."""

    k: Tensor
    v: Tensor
    pages: Pages

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """Stands for a cache layer's."""
        if keys.shape[2] != 1:
            raise neve.UnsupportedError("a layer caches several tokens in a step")
        neve.append_kv_(self.k, self.v, keys[:, :, 0].contiguous(), values[:, :, 0].contiguous(), self.pages.slots)
        self.pages.unread_layers += 1
        return self.k.transpose(1, 2), self.v.transpose(1, 2)


class StepCache:
    """The user's cache keeps views of the buffers. Steps only append, so a view that was handed out never changes.

    Args:
        cache: an ordinary one.
        padding: `[batch]`, how many of each row's first columns are hidden.
    """

    def __init__(self, cache: Any, padding: Tensor) -> None:
        self._layers, self._steps = list(cache.layers), 0
        filled = {i: layer for i, layer in enumerate(self._layers) if getattr(layer, "keys", None) is not None}
        lengths = {layer.get_seq_length() for layer in filled.values()}
        if len(lengths) > 1 or any(
            layer.keys.dim() != 4 or len(layer.keys) != len(padding) for layer in filled.values()
        ):
            raise neve.UnsupportedError("the layers of its cache hold different tokens")
        self.length: int | None = lengths.pop() if lengths else None
        """None if it has only recurrent states."""
        step_bytes = sum(x[:, :, :1].nbytes for layer in filled.values() for x in (layer.keys, layer.values))
        self.room = min(max(_ROOM_BYTES // max(step_bytes, 1), _LEAST_ROOM), MOST_ROOM)

        kinds = list(dict.fromkeys(map(_kind_of, filled.values())))
        # One launch advances the cache's length, and the slots and lengths of each kind of layer.
        self._indices = padding.new_full((1 + 2 * len(kinds), len(padding)), self.length or 0, dtype=torch.int32)
        self._offset = StepOffset(0)
        self._offset.pages = {}
        pages_of = {}
        for (columns, window), indices in zip(kinds, self._indices[1:].split(2), strict=False):
            capacity = columns + self.room + PAGE_SIZE
            while capacity in self._offset.pages:
                capacity += 1
            starts = (padding - ((self.length or 0) - columns)).clamp(min=0)
            self._offset.pages[capacity] = pages_of[columns, window] = Pages(starts, columns, capacity, window, indices)

        self.counts: list[Tensor] = []
        """The token counts of recurrent layers, which fused layers leave for one launch at the step's end."""
        self.buffers: dict[int, Buffers] = {}
        self._views: list[tuple[Any, Tensor, Tensor, int, int | None]] = []
        for i, layer in filled.items():
            columns, window = kind = _kind_of(layer)
            k, v = (_with_room(x, pages_of[kind].capacity) for x in (layer.keys, layer.values))
            self.buffers[i] = Buffers(k, v, pages_of[kind])
            self._views.append((layer, k.transpose(1, 2), v.transpose(1, 2), columns, window))
            # The old tensors are freed layer by layer.
            layer.keys, layer.values = (x[:, :columns].transpose(1, 2) for x in (k, v))
        self._contents = contents(self._layers)
        self.stand_in = copy.copy(cache)
        """The cache that the model is given in a step. Like a static cache, it has its length in a tensor."""
        self.stand_in.layers = [self._stand_in_for(i, layer) for i, layer in enumerate(self._layers)]

    def can_extend(self, cache: Any) -> bool:
        """Whether there is room, and nobody else has changed the cache since the last step."""
        now = contents(cache.layers)
        return (
            self._steps < self.room and len(now) == len(self._contents) and all(map(operator.is_, now, self._contents))
        )

    def changing_state(self) -> Iterator[Tensor]:
        """What a step overwrites."""
        yield self._indices
        for layer in self._layers:
            fields = vars(layer)
            states = *fields.get("conv_states", {}).values(), *fields.get("recurrent_states", {}).values()
            yield from (x for x in (*states, fields.get("cumulative_length_linear")) if x is not None)

    def advance(self) -> None:
        """The last part of a step on the device."""
        if any(pages.unread_layers for pages in self._offset.pages.values()):
            raise neve.UnsupportedError("a layer reads its cache without the causal mask")
        self._indices += 1
        if self.counts:
            torch._foreach_add_(self.counts, 1)
            self.counts.clear()

    def show_step(self) -> None:
        """Brings the user's cache up to the step that has been started."""
        self._steps += 1
        for layer, k, v, columns, window in self._views:
            end = columns + self._steps
            start = 0 if window is None else max(0, end - window + 1)
            layer.keys, layer.values = k.narrow(2, start, end - start), v.narrow(2, start, end - start)
            if window is not None:
                layer.cumulative_length += 1
        if self.length is not None:
            self.length += 1
        self._contents = contents(self._layers)

    def _stand_in_for(self, index: int, layer: Any) -> Any:
        if not isinstance(layer, cache_utils.CacheLayerMixin):
            return layer
        twin: Any = copy.copy(layer)
        length, offset = self._indices[0, 0], self._offset
        buffers = self.buffers.get(index)
        twin.keys = twin.values = None
        twin.update = buffers.update if buffers else None
        twin.get_seq_length = lambda: length
        twin.get_mask_sizes = lambda *arguments: (buffers.pages.capacity if buffers else 1, offset)
        return twin


def _kind_of(layer: Any) -> tuple[int, int | None]:
    return layer.keys.shape[2], layer.sliding_window if layer.is_sliding else None


def _with_room(x: Tensor, capacity: int) -> Tensor:
    """The room holds zeros, as a layer may compute on all of its cache before attention picks the keys."""
    batch, heads, columns, head_dim = x.shape
    buffer = x.new_zeros(batch, capacity, heads, head_dim)
    buffer[:, :columns] = x.transpose(1, 2)
    return buffer
