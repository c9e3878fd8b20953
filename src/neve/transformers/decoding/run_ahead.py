"""Lets `generate` prepare a step while the GPU still runs the one before, which saves 1 to 2 ms a token.

transformers can look for the end of the text one step late, but on a GPU does so only for compiled models.
"""

import functools
import weakref
from typing import Any

RECORDABLE: weakref.WeakSet[Any] = weakref.WeakSet()
"""The caches that a decoder with steps has filled."""
PRIVATE: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those of them that `generate` keeps to itself. It only ever appends visible tokens to their masks."""


@functools.cache
def enable() -> None:
    from transformers.generation import utils

    if not hasattr(utils, "DeferredStopCheck"):
        return
    check: Any = utils.DeferredStopCheck
    is_supported = check.is_supported

    @functools.wraps(is_supported)
    def also_for_steps(device: Any, cache: Any, cache_is_returned: bool, is_assistant: bool, **options: Any) -> bool:
        if (
            device.type == "cuda"
            and cache is not None
            and cache in RECORDABLE
            and not (cache_is_returned or is_assistant)
        ):
            PRIVATE.add(cache)
            return True
        return bool(is_supported(device, cache, cache_is_returned, is_assistant, **options))

    check.is_supported = staticmethod(also_for_steps)
