"""Wan's block."""

from typing import Any

from torch import Tensor

from neve.diffusers.parts import (
    ResidualStream,
    Rows,
    attend,
    feed_forward,
    multiply,
    normalize_and_rotate,
    shared_input,
)

_TEXT_TOKENS = 512  # An image's tokens come before them, as in diffusers' processor.


def forward(block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any) -> Tensor:
    by_token = temb if temb.dim() == 4 else temb[:, None]
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (block.scale_shift_table + by_token.float()).unbind(2)
    stream, own, cross = ResidualStream(hidden_states), block.attn1, block.attn2

    x = stream.normalized(block.norm1, own.to_q, own.to_k, own.to_v, scale=scale, shift=shift)
    tables = rotary_emb and (rotary_emb[0][..., ::2].contiguous(), rotary_emb[1][..., 1::2].contiguous())
    q = normalize_and_rotate(own.norm_q, multiply(own.to_q, x), tables)
    k = normalize_and_rotate(own.norm_k, multiply(own.to_k, x), tables)
    stream.add(own.to_out[0](attend(own, q, k, multiply(own.to_v, x))), gate)

    stream.add(
        cross.to_out[0](_attend_to_context(cross, stream.normalized(block.norm2, cross.to_q), encoder_hidden_states))
    )
    feed_forward(block.ffn, stream, block.norm3, mlp_scale, mlp_shift, mlp_gate)
    return stream.result()


def _attend_to_context(layer: Any, x: Rows, context: Tensor) -> Tensor:
    q = normalize_and_rotate(layer.norm_q, multiply(layer.to_q, x))

    def attend_to(tokens: Tensor, to_k: Any, to_v: Any, norm: Any) -> Tensor:
        rows = shared_input(tokens, to_k, to_v)
        return attend(
            layer, q, normalize_and_rotate(norm, multiply(to_k, rows)), multiply(to_v, rows), is_parallel=False
        )

    if layer.add_k_proj is None:
        return attend_to(context, layer.to_k, layer.to_v, layer.norm_k)
    image, text = context.tensor_split([context.shape[1] - _TEXT_TOKENS], 1)
    of_image = attend_to(image, layer.add_k_proj, layer.add_v_proj, layer.norm_added_k)
    return of_image.add_(attend_to(text, layer.to_k, layer.to_v, layer.norm_k))
