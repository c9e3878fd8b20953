"""Flux's two kinds of block: with a stream each for the text and the image, and with one for both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import neve
from neve.diffusers.parts import (
    ResidualStream,
    Rows,
    activation_kind,
    attend,
    feed_forward,
    format_of_parts,
    multiply,
    multiply_and_activate,
    multiply_joined,
    normalize_and_rotate,
)

_LARGEST_FLOAT16 = 65504


class _Tokens(NamedTuple):
    """Some of the tokens of joint attention, with their layers for q, k and v and their norms for q and k."""

    x: Rows
    projections: Sequence[Any]
    norms: Sequence[Any]


def forward(
    block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    layer, text, image = block.attn, ResidualStream(encoder_hidden_states), ResidualStream(hidden_states)
    of_text, of_image = _modulate(block.norm1_context, temb, 6), _modulate(block.norm1, temb, 6)
    text_layers = (layer.add_q_proj, layer.add_k_proj, layer.add_v_proj), (layer.norm_added_q, layer.norm_added_k)
    tokens = []
    for stream, norm, (shift, scale, *_), projections, norms in (
        (text, block.norm1_context, of_text, *text_layers),
        (image, block.norm1, of_image, (layer.to_q, layer.to_k, layer.to_v), (layer.norm_q, layer.norm_k)),
    ):  # fmt: skip
        tokens.append(_Tokens(stream.normalized(norm.norm, *projections, scale=scale, shift=shift), projections, norms))
    results = _attend(layer, tokens, image_rotary_emb, joint_attention_kwargs).split(
        [own.x.shape[1] for own in tokens], 1
    )
    for stream, x, output, norm, mlp, (_, _, gate, shift, scale, mlp_gate) in (
        (text, results[0], layer.to_add_out, block.norm2_context, block.ff_context, of_text),
        (image, results[1], layer.to_out[0], block.norm2, block.ff, of_image),
    ):
        stream.add(output(x.contiguous()), gate)
        feed_forward(mlp, stream, norm, scale, shift, mlp_gate)
    return _clipped(text.result()), image.result()


def forward_of_single(
    block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    layer, stream = block.attn, ResidualStream(_joined(encoder_hidden_states, hidden_states))
    (shift, scale, gate), projections = _modulate(block.norm, temb, 3), (layer.to_q, layer.to_k, layer.to_v)
    x = stream.normalized(block.norm.norm, *projections, block.proj_mlp, scale=scale, shift=shift)
    tokens = _Tokens(x, projections, (layer.norm_q, layer.norm_k))
    attended, kind = _attend(layer, [tokens], image_rotary_emb, joint_attention_kwargs), activation_kind(block.act_mlp)
    hidden = multiply_and_activate(block.proj_mlp, x, kind, **format_of_parts(block.proj_out))
    stream.add(multiply_joined(block.proj_out, attended, hidden), gate)
    return tuple(_clipped(stream.result()).tensor_split([encoder_hidden_states.shape[1]], 1))


def _joined(text: Tensor, image: Tensor) -> Tensor:
    """After the first block these are the two parts of one tensor, and need no copy."""
    are_alike = text.dtype == image.dtype and text.stride() == image.stride() and text.shape[::2] == image.shape[::2]
    shares_memory = text.untyped_storage().data_ptr() == image.untyped_storage().data_ptr()
    if are_alike and shares_memory and image.storage_offset() - text.storage_offset() == text.shape[1] * text.stride(1):
        return text.as_strided((len(text), text.shape[1] + image.shape[1], text.shape[2]), text.stride())
    return torch.cat([text, image], 1)


def _modulate(norm: Any, temb: Tensor, count: int) -> tuple[Tensor, ...]:
    if getattr(norm, "emb", None) is not None:
        raise neve.UnsupportedError("its norm embeds the timestep itself")
    return tuple(norm.linear(norm.silu(temb))[:, None].chunk(count, -1))


def _attend(layer: Any, tokens: Sequence[_Tokens], rotary: Any, options: dict[str, Any] | None) -> Tensor:
    if set(options or ()) - {"attention_mask"}:
        raise neve.UnsupportedError("its attention has options that neve does not know")
    like, first = tokens[0].x, 0
    shape = like.shape[0], sum(own.x.shape[1] for own in tokens), layer.inner_dim
    q, k, v = (torch.empty(shape, dtype=like.dtype, device=like.device) for _ in range(3))
    rotary = rotary and [table.to(v.device, torch.float32) for table in rotary]
    for own in tokens:
        rows = slice(first, first := first + own.x.shape[1])
        for joint, norm, projection in zip((q, k), own.norms, own.projections, strict=False):
            heads, out = (y.unflatten(2, (layer.heads, -1)) for y in (multiply(projection, own.x), joint[:, rows]))
            # Each head is a row to the norm, and the tables have a value for each of its elements.
            tables = rotary and [table[rows, None].expand(heads.shape) for table in rotary]
            normalize_and_rotate(norm, heads, tables, out=out)
        multiply(own.projections[2], own.x, v[:, rows])
    return attend(layer, q, k, v, (options or {}).get("attention_mask"))


def _clipped(x: Tensor) -> Tensor:
    return x.clamp_(-_LARGEST_FLOAT16, _LARGEST_FLOAT16) if x.dtype == torch.float16 else x
