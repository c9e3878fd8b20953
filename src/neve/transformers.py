"""neve as an attention implementation of Hugging Face transformers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neve.build.errors import UnsupportedError
from neve.ops.attention.attention import attention

NAME = "neve"
# Arguments of some models' layers that would change the result.
_REFUSED = ("indices", "block_indices", "sinks")


def register() -> None:
    """Lets a model be loaded with `attn_implementation="neve"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _make_mask)


class _CausalMask(NamedTuple):
    """Stands for a mask of `shape` whose last query is at its last key, in memory that is linear in the keys."""

    shape: tuple[int, int, int, int]
    window_left: int | None
    shown_keys: Tensor | None
    ndim: int = 4


def _make_mask(*, attention_mask: Tensor | _CausalMask | None = None, **arguments: Any) -> Tensor | _CausalMask | None:
    # Generation may make the masks first, and pass them to a model that asks for them again.
    if isinstance(attention_mask, _CausalMask):
        return attention_mask
    return _mask_of_padding(attention_mask, **arguments)


def _mask_of_padding(
    padding: Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: Any = 0,
    kv_offset: int = 0,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    **others: Any,
) -> Tensor | _CausalMask | None:
    from transformers import masking_utils

    padded = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
    shown_keys = None if padded is None else padded[:, None, None, kv_offset : kv_offset + kv_length]
    if allow_is_bidirectional_skip and mask_function is masking_utils.bidirectional_mask_function:
        return shown_keys

    # A skip is allowed only where nothing is laid over the causal mask but a window or chunks.
    slides = getattr(config, "sliding_window", None) == local_size != getattr(config, "attention_chunk_size", None)
    known = mask_function is masking_utils.causal_mask_function if local_size is None else slides
    # A static cache keeps its length in a tensor.
    ends_together = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if allow_is_causal_skip and known and ends_together:
        if shown_keys is None and local_size is None:
            return None
        window_left = None if local_size is None else local_size - 1
        return _CausalMask((batch_size, 1, q_length, kv_length), window_left, shown_keys)

    whole: Tensor | None = masking_utils.sdpa_mask(
        batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
        mask_function=mask_function, attention_mask=padding, allow_is_causal_skip=False, **others,
    )  # fmt: skip
    return whole


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | _CausalMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """As in eager attention, the mask alone says what a query sees. Without one, the layer says if it is causal."""
    if dropout:
        raise UnsupportedError(f"neve's attention has no dropout, but the model asks for {dropout}; call model.eval()")
    for name in (*_REFUSED, *["cu_seq_lens_q"] * (attention_mask is None)):
        if others.get(name) is not None:
            raise UnsupportedError(f"{type(module).__name__} passes `{name}`, which neve's attention does not take")

    if isinstance(attention_mask, _CausalMask):
        causal, left, mask = True, attention_mask.window_left, attention_mask.shown_keys
    elif attention_mask is None:
        causal, left, mask = getattr(module, "is_causal", True) if is_causal is None else is_causal, None, None
    else:
        causal, left, mask = False, None, attention_mask
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)
    out = attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2),
        causal=causal, window=(left, None), mask=mask, scale=scaling, softcap=softcap, sinks=s_aux,
    )  # fmt: skip
    return out, None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is not None:
        bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return bias.contiguous()
