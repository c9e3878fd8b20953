"""The forward of a decoder, such as `LlamaModel`, which turns the calls that decode a token into steps."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import neve
from neve.nn.serving import own_class
from neve.runtime.tensors import host_may_read
from neve.transformers import NAME
from neve.transformers.decoding import cache as caches
from neve.transformers.decoding import run_ahead
from neve.transformers.decoding.step import Call, Step, find_padding
from neve.transformers.decoding.watch import Watch
from neve.transformers.masks import LazyMask


class Decoding:
    def __init__(self) -> None:
        run_ahead.enable()
        self._steps: weakref.WeakKeyDictionary[Any, Step] = weakref.WeakKeyDictionary()
        self._unrecordable: weakref.WeakSet[Any] = weakref.WeakSet()
        self._last_seen: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoding, ()

    def __call__(self, decoder: Any, *arguments: Any, **options: Any) -> Any:
        name, cache = next(((name, x) for name, x in options.items() if type(x) is DynamicCache), ("", None))
        if cache is not None and (result := self._try_step(decoder, arguments, options, name)) is not None:
            return result
        result = own_class(decoder).forward(decoder, *arguments, **options)
        for x in result.values() if isinstance(result, dict) else ():
            if type(x) is DynamicCache:
                self._last_seen[x] = _identities(x)
                run_ahead.RECORDABLE.add(x)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _try_step(self, decoder: Any, arguments: tuple[Any, ...], options: dict[str, Any], cache_name: str) -> Any:
        cache, call = options[cache_name], _as_call(decoder, arguments, options, cache_name)
        step = self._steps.pop(cache, None)
        if call is None or cache in self._unrecordable:
            return None
        if step is None or not step.takes(call):
            # Beam search changes its cache before every call, so that no graph would be replayed twice.
            if step is None and self._last_seen.get(cache) != _identities(cache):
                return None
            if step is not None and step.replays == 1:  # Something differs from each call to the next.
                self._unrecordable.add(cache)
                return None
            del step  # Its buffers are freed as the next one's are filled.
            if (step := self._record(decoder, call)) is None:
                return None
        self._steps[cache] = step
        return step.run(call)

    def _record(self, decoder: Any, call: Call) -> Step | None:
        if not caches.is_ordinary(call.cache) or (padding := find_padding(call)) is None:
            return None
        try:
            watch = Watch(decoder)
        except neve.UnsupportedError:  # Whoever added hooks or adapters expects them to run.
            self._unrecordable.add(call.cache)
            return None
        try:
            step = Step(decoder, call, padding, watch)
        except Exception as error:  # If the model itself is at fault, its own forward says so next.
            self._unrecordable.add(call.cache)
            if call.tokens.is_cuda:
                reason = str(error).partition("\n")[0]
                warnings.warn(f"{type(decoder).__name__} decodes without a CUDA graph: {reason}", stacklevel=1)
            return None
        return step if step.takes(call) else None


def check_recordable(decoder: Any) -> None:
    """Raises `UnsupportedError` with the reason, if that is known before any call."""
    if decoder.config._attn_implementation != NAME:
        raise neve.UnsupportedError("its attention is not neve's")
    # transformers has then tested that nothing in its Python depends on the cache's length or on a tensor's values.
    if not decoder._can_compile_fullgraph:
        raise neve.UnsupportedError("transformers cannot compile it whole")
    if not caches.has_ordinary_layers(DynamicCache(config=decoder.config)):
        raise neve.UnsupportedError("its cache holds more than keys, values and recurrent states")
    Watch(decoder)


def _identities(cache: Any) -> list[int]:
    """References would keep the tensors alive that a cache has replaced."""
    return list(map(id, caches.contents(cache.layers)))


def _as_call(decoder: Any, arguments: tuple[Any, ...], options: dict[str, Any], cache_name: str) -> Call | None:
    """None unless it asks for nothing but the hidden state of one more token in each row, in inference."""
    if torch.is_grad_enabled() or decoder.training or len(arguments) > 1 or decoder.config._attn_implementation != NAME:
        return None
    others = options | {"input_ids": arguments[0]} if arguments else dict(options)
    cache, mask = others.pop(cache_name), others.pop("attention_mask", None)
    tokens = others.get("inputs_embeds") if others.get("input_ids") is None else others["input_ids"]
    if not isinstance(tokens, Tensor) or tokens.shape[1:2] != (1,) or not len(tokens) or not host_may_read(tokens):
        return None
    if torch.is_autocast_enabled(tokens.device.type) or not (tokens.is_cuda or tokens.is_cpu):
        return None
    config = decoder.config
    asked = (others.get(name, getattr(config, name, None)) for name in ("output_hidden_states", "output_router_logits"))
    if any(asked) or others.get("output_attentions") or others.get("return_dict", config.return_dict) is False:
        return None
    if isinstance(mask, dict):  # Models for images make the masks of their decoder.
        if not all(isinstance(x, LazyMask) and x.hides_only_padding() for x in mask.values()):
            return None
        mask = mask["full_attention"].visibility.mask if "full_attention" in mask else NotImplemented
        mask = mask[:, 0, 0] if isinstance(mask, Tensor) else mask
    if mask is not None and not (type(mask) is Tensor and mask.dim() == 2 and len(mask) == len(tokens)):
        return None
    for x in (*others.values(), mask):
        if not (x is None or type(x) in (bool, int) or (type(x) is Tensor and x.device == tokens.device)):
            return None
    return Call(cache, cache_name, mask, others, tokens)
