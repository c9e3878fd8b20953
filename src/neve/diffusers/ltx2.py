"""LTX-2's block, in which video and audio each attend to themselves, to their text and to each other."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import neve
from neve.diffusers.parts import (
    ResidualStream,
    Rows,
    attend,
    feed_forward,
    multiply,
    normalize_and_rotate,
    shared_input,
)


class _Side(NamedTuple):
    """Video or audio. `prefix` is that of its layers in the block."""

    prefix: str
    stream: ResidualStream
    modulation: tuple[Tensor, ...]


def forward(
    block: Any, hidden_states: Tensor, audio_hidden_states: Tensor, encoder_hidden_states: Tensor,
    audio_encoder_hidden_states: Tensor, temb: Tensor, temb_audio: Tensor, temb_ca_scale_shift: Tensor,
    temb_ca_audio_scale_shift: Tensor, temb_ca_gate: Tensor, temb_ca_audio_gate: Tensor, temb_prompt: Any = None,
    temb_prompt_audio: Any = None, video_rotary_emb: Any = None, audio_rotary_emb: Any = None,
    ca_video_rotary_emb: Any = None, ca_audio_rotary_emb: Any = None, encoder_attention_mask: Any = None,
    audio_encoder_attention_mask: Any = None, self_attention_mask: Any = None, audio_self_attention_mask: Any = None,
    a2v_cross_attention_mask: Any = None, v2a_cross_attention_mask: Any = None, use_a2v_cross_attention: bool = True,
    use_v2a_cross_attention: bool = True, perturbation_mask: Any = None, all_perturbed: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if block.perturbed_attn and (perturbation_mask is not None or all_perturbed):
        raise neve.UnsupportedError("its attention is perturbed")
    batch = len(hidden_states)
    video = _Side("", ResidualStream(hidden_states), block.get_mod_params(block.scale_shift_table, temb, batch))
    audio = _Side(
        "audio_",
        ResidualStream(audio_hidden_states),
        block.get_mod_params(block.audio_scale_shift_table, temb_audio, batch),
    )
    _attend_to_itself(block, video, video_rotary_emb, self_attention_mask)
    _attend_to_itself(block, audio, audio_rotary_emb, audio_self_attention_mask)
    _attend_to_text(block, video, encoder_hidden_states, temb_prompt, encoder_attention_mask)
    _attend_to_text(block, audio, audio_encoder_hidden_states, temb_prompt_audio, audio_encoder_attention_mask)

    # Of a table's rows, two are the scale and shift for each direction, and the last gates what its side receives.
    video_table, audio_table = (
        block.video_a2v_cross_attn_scale_shift_table,
        block.audio_a2v_cross_attn_scale_shift_table,
    )
    of_video = block.get_mod_params(video_table[:4], temb_ca_scale_shift, batch)
    of_audio = block.get_mod_params(audio_table[:4], temb_ca_audio_scale_shift, batch)

    def rows(side: _Side, direction: int, *readers: Any) -> Rows:
        norm, own = (block.audio_to_video_norm, of_video) if side is video else (block.video_to_audio_norm, of_audio)
        return side.stream.normalized(norm, *readers, scale=own[2 * direction], shift=own[2 * direction + 1])

    received = []
    if use_a2v_cross_attention:
        layer, tables = block.audio_to_video_attn, (ca_video_rotary_emb, ca_audio_rotary_emb)
        x, context = rows(video, 0, *_query_readers(layer)), rows(audio, 0, layer.to_k, layer.to_v)
        gate = block.get_mod_params(video_table[4:], temb_ca_gate, batch)[0]
        received.append((video, _attend(layer, x, context, a2v_cross_attention_mask, *tables), gate))
    if use_v2a_cross_attention:
        layer, tables = block.video_to_audio_attn, (ca_audio_rotary_emb, ca_video_rotary_emb)
        x, context = rows(audio, 1, *_query_readers(layer)), rows(video, 1, layer.to_k, layer.to_v)
        gate = block.get_mod_params(audio_table[4:], temb_ca_audio_gate, batch)[0]
        received.append((audio, _attend(layer, x, context, v2a_cross_attention_mask, *tables), gate))
    for side, x, gate in received:
        side.stream.add(x, gate)

    for prefix, stream, modulation in (video, audio):
        shift, scale, gate = modulation[3:6]
        feed_forward(getattr(block, f"{prefix}ff"), stream, getattr(block, f"{prefix}norm3"), scale, shift, gate)
    return video.stream.result(), audio.stream.result()


def _attend_to_itself(block: Any, side: _Side, tables: Any, mask: Tensor | None) -> None:
    norm, layer, (shift, scale, gate, *_) = (
        *(getattr(block, side.prefix + name) for name in ("norm1", "attn1")),
        side.modulation,
    )
    x = side.stream.normalized(norm, *_query_readers(layer), layer.to_k, layer.to_v, scale=scale, shift=shift)
    side.stream.add(_attend(layer, x, x, mask, tables), gate)


def _attend_to_text(block: Any, side: _Side, text: Tensor, temb: Tensor | None, mask: Tensor | None) -> None:
    norm, layer = (getattr(block, side.prefix + name) for name in ("norm2", "attn2"))
    is_modulated = getattr(block, f"{side.prefix or 'video_'}cross_attn_adaln")
    shift, scale, gate = side.modulation[6:9] if is_modulated else (None, None, None)
    if block.cross_attn_adaln:
        table = getattr(block, f"{side.prefix}prompt_scale_shift_table")
        text_shift, text_scale = table.to(text) if temb is None else block.get_mod_params(table, temb, len(text))
        text = text * (1 + text_scale) + text_shift
    x = side.stream.normalized(norm, *_query_readers(layer), scale=scale, shift=shift)
    side.stream.add(_attend(layer, x, shared_input(text, layer.to_k, layer.to_v), mask), gate)


def _query_readers(layer: Any) -> list[Any]:
    return [own for own in (layer.to_q, layer.to_gate_logits) if own is not None]


def _attend(layer: Any, x: Rows, context: Rows, mask: Any, tables: Any = None, key_tables: Any = None) -> Tensor:
    if layer.rope_type not in ("interleaved", "split"):
        raise neve.UnsupportedError(f"its RoPE is {layer.rope_type}")
    interleaved = layer.rope_type == "interleaved"

    def turned(norm: Any, rows: Tensor, own: Any) -> Tensor:
        if own is not None and not interleaved and own[0].dim() != 4:
            raise neve.UnsupportedError("its rotary tables have no heads")
        return normalize_and_rotate(
            norm, rows, own if interleaved or own is None else [y.transpose(1, 2) for y in own], interleaved
        )

    if mask is not None:
        mask = layer.prepare_attention_mask(mask, context.shape[1], context.shape[0])
        mask = mask.view(context.shape[0], layer.heads, -1, mask.shape[-1])
    q = turned(layer.norm_q, multiply(layer.to_q, x), tables)
    k = turned(layer.norm_k, multiply(layer.to_k, context), tables and (key_tables or tables))
    attended = attend(layer, q, k, multiply(layer.to_v, context), mask)
    if layer.to_gate_logits is not None:
        gates = 2 * torch.sigmoid(multiply(layer.to_gate_logits, x))
        attended = (attended.unflatten(2, (layer.heads, -1)) * gates[..., None]).flatten(2)
    result: Tensor = layer.to_out[0](attended)
    return result
