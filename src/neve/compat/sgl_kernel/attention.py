"""`sgl_kernel.attention`"""

import math

from torch import Tensor

import neve
from neve.compat.flashinfer import cascade


def lightning_attention_decode(
    q: Tensor, k: Tensor, v: Tensor, past_kv: Tensor, slope: Tensor, output: Tensor, new_kv: Tensor
) -> None:
    if new_kv.shape != past_kv.shape:
        raise ValueError(f"new_kv must have past_kv's shape, {list(past_kv.shape)}, not {list(new_kv.shape)}")
    q, k, v, output = (x.squeeze(2) for x in (q, k, v, output))
    neve.lightning_attention_(q, k, v, new_kv.copy_(past_kv), slope.flatten(), out=output)


def merge_state(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_merged: Tensor | None = None, s_merged: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The LSEs are in base 2."""
    return _delivered(*cascade.merge_state(v_a, s_a, v_b, s_b), v_merged, s_merged)


def merge_state_v2(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_merged: Tensor | None = None, s_merged: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The LSEs are in base e. FlashAttention 2 gives +inf for a row without keys, which is an empty part as -inf is."""
    s_a, s_b = (lse.float().masked_fill(lse.isposinf(), -math.inf) for lse in (s_a, s_b))
    return _delivered(*neve.merge_attention(v_a, s_a, v_b, s_b), v_merged, s_merged)


def _delivered(v: Tensor, s: Tensor, v_merged: Tensor | None, s_merged: Tensor | None) -> tuple[Tensor, Tensor]:
    return v if v_merged is None else v_merged.copy_(v), s if s_merged is None else s_merged.copy_(s)
