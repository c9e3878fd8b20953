"""Enters neve in transformers' registries."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from neve.nn.serving import own_class
from neve.transformers import NAME, batching
from neve.transformers.attention import attend, obstacle_to_attention
from neve.transformers.feed_forward import mix_experts
from neve.transformers.masks import make_mask


def register_all() -> None:
    importlib.import_module("neve.transformers.quantizer")
    if NAME not in AttentionInterface():
        choose = PreTrainedModel.get_correct_attn_implementation
        PreTrainedModel.get_correct_attn_implementation = _with_eager_fallback(choose)  # type: ignore[method-assign]
        # Attention itself works on releases of transformers that lack these hooks.
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module("transformers.integrations.moe").ExpertsInterface.register(NAME, mix_experts)
            batching.enable()
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)


def _with_eager_fallback(choose: Callable[..., str]) -> Callable[..., str]:
    """transformers accepts a registered name for any model, and has no hook that could decline one."""

    @functools.wraps(choose)
    def choose_for(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        if chosen != NAME or not (obstacle := obstacle_to_attention(own_class(model))):
            return chosen
        warnings.warn(f"{type(model).__name__} keeps its eager attention, as it {obstacle}", stacklevel=2)
        return "eager"

    return choose_for
