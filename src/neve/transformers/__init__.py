"""neve as an attention implementation of Hugging Face transformers."""

import functools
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
        if chosen != NAME or model._can_set_attn_implementation():
            return chosen
        warnings.warn(f"{type(model).__name__} computes attention by itself, so it does not run on neve", stacklevel=2)
        return "eager"

    return choose_for
