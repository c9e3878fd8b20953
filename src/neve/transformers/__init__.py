"""neve as an attention implementation of Hugging Face transformers."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from neve.transformers.attention import attend
from neve.transformers.masks import make_mask

__all__ = ["register"]

NAME = "neve"


def register() -> None:
    """Lets a model be loaded with `attn_implementation="neve"`.

    A model that computes attention by itself, such as BLOOM or MPNet, keeps its eager attention, with a warning.

    Raises:
        ImportError: if transformers is not installed.
    """
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    if NAME not in AttentionInterface():
        choose = PreTrainedModel.get_correct_attn_implementation
        PreTrainedModel.get_correct_attn_implementation = _with_eager_fallback(choose)  # type: ignore[method-assign]
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)


def _with_eager_fallback(choose: Callable[..., str]) -> Callable[..., str]:
    """transformers accepts a registered name for any model, and has no hook that could decline one."""

    @functools.wraps(choose)
    def choose_for(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        architecture: Any = type(model)
        if chosen != NAME or not (obstacle := _obstacle(architecture)):
            return chosen
        warnings.warn(f"{type(model).__name__} keeps its eager attention, as it {obstacle}", stacklevel=2)
        return "eager"

    return choose_for


@functools.cache
def _obstacle(model_class: Any) -> str | None:
    """Read from the model's source, as transformers itself does. One without a source is tried."""
    try:
        source = inspect.getsource(sys.modules[model_class.__module__])
    except (KeyError, OSError, TypeError):
        return None
    if not model_class._can_set_attn_implementation() or "_CLASSES[config._attn_implementation]" in source:
        return "computes attention by itself"
    # Nothing has then checked that its layers say rightly whether they are causal.
    if not any(getattr(model_class, f"_supports_{name}") for name in ("sdpa", "flash_attn", "flex_attn")):
        return "supports no other attention than eager"
    return "selects blocks of keys, which neve's attention cannot" if "block_indices=" in source else None
