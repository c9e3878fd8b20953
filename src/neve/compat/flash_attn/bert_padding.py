"""`flash_attn.bert_padding`: between padded and packed batches."""

import torch
from torch import Tensor

from neve.compat.batches import offsets_of


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The kept tokens, their flat indices, their offsets, the longest length, and the lengths without the unused."""
    kept = attention_mask.bool() if unused_mask is None else attention_mask.bool() | unused_mask.bool()
    (indices,), lengths = kept.flatten().nonzero(as_tuple=True), kept.sum(-1)
    used = attention_mask.sum(-1, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[indices], indices, offsets_of(lengths).int(), int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:]).index_put((indices,), hidden_states)
    return padded.view(batch, seqlen, *hidden_states.shape[1:])
