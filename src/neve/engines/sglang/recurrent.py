"""SGLang's gated delta rule, Kimi's delta attention and Mamba-2, between their projections and their norms.

A step that verifies drafts is left to SGLang, and so is a pool that holds more than states.
"""

import functools
import importlib
import importlib.metadata
import types
from typing import Any, NamedTuple

import torch
from sglang.srt.configs.mamba_utils import mamba2_state_dtype
from torch import Tensor

from neve.engines import recurrent
from neve.engines.recurrent import Requests

_IS_BEFORE_1_0 = importlib.metadata.version("sglang").startswith("0.")
_RULES = {
    "sglang.srt.models.qwen3_5.Qwen3_5GatedDeltaNet": "delta",
    "sglang.srt.models.qwen3_next.Qwen3GatedDeltaNet": "delta",
    "sglang.srt.models.kimi_linear.KimiDeltaAttention": "channel_delta",
    "sglang.srt.layers.attention.mamba.mamba.MambaMixer2": "scan",
}
_BACKENDS = "sglang.srt.layers.attention.linear"
_REPLAY_BUFFERS = "replayssm_d", "replayssm_rawv", "replayssm_cursor"
_GRAPH_EVENTS = "sglang.srt.model_executor.runner_backend_utils.hicache_graph_events"
# SGLang's prefix cache keeps states only at multiples of this.
_SNAPSHOT_INTERVAL = 64


def hooks() -> dict[str, Any]:
    backends = f"{_BACKENDS}.gdn_backend.GDNAttnBackend", f"{_BACKENDS}.kda_backend.KDAAttnBackend"
    steps = {"forward_decode": _decode, "forward_extend": _extend}
    return {f"{backend}.{name}": hook for backend in backends for name, hook in steps.items()}


def take(module: Any, model_config: Any, *, batch_invariant: bool) -> None:
    rule, config = _RULES.get(torch.typename(type(module))), model_config.hf_config
    if rule is None or getattr(config, "mamba_chunk_size", _SNAPSHOT_INTERVAL) % _SNAPSHOT_INTERVAL != 0:
        return
    state_dtypes = mamba2_state_dtype(config)
    dtypes = model_config.dtype, (state_dtypes.conv, state_dtypes.temporal)
    if rule == "scan":
        dims = module.ssm_state_size, module.head_dim
        if recurrent.take(rule, module.conv1d.weight, module.activation, *dims, *dtypes):
            module.forward = types.MethodType(functools.partial(_mamba, batch_invariant=batch_invariant), module)
    elif (layer := module.attn).lower_bound is None:
        dims = layer.head_k_dim, layer.head_v_dim
        if recurrent.take(rule, layer.conv_weights, layer.activation, *dims, *dtypes):
            layer.neve_rule, layer.neve_batch_invariant = rule, batch_invariant


class _Snapshots(NamedTuple):
    """What the prefix cache keeps of a batch of prompts: at most one state of each."""

    table: Tensor
    """The recurrence's `snapshot_slots`."""
    window_tokens: Tensor
    """The last inputs before each of those states, which are the convolution's."""
    windows: Requests


def _snapshots(requests: Requests, rows: Tensor, starts: Tensor, slots: Tensor, inputs: int, tokens: int) -> _Snapshots:
    """The requests at `rows` keep, in `slots`, their states after the windows of `inputs` tokens from `starts`."""
    assert requests.q_offsets is not None
    table = slots.new_full((len(requests.slots), tokens // _SNAPSHOT_INTERVAL + 1), -1)
    columns = (starts + inputs - requests.q_offsets[rows]) // _SNAPSHOT_INTERVAL - 1
    table[rows, columns.clamp(min=0)] = slots
    window_tokens = (starts[:, None] + torch.arange(inputs, device=slots.device)).flatten().clamp(max=tokens - 1)
    offsets = torch.arange(0, len(window_tokens) + 1, inputs, device=slots.device)
    return _Snapshots(table, window_tokens, Requests(slots, offsets))


def _prompts(batch: Any, has_state: Tensor, inputs: int, tokens: int) -> tuple[Requests, _Snapshots | None]:
    requests = Requests(batch.mamba_cache_indices, batch.query_start_loc, ~has_state)
    if not batch.has_mamba_track_mask:
        return requests, None
    kept = batch.mamba_track_mask_indices, batch.track_conv_indices[:, 0], batch.conv_states_mask_indices
    return requests, _snapshots(requests, *kept, inputs, tokens)


def _prompts_in_graph(tables: Any, inputs: int, tokens: int) -> tuple[Requests, _Snapshots | None]:
    requests = Requests(tables.cache_indices, tables.cu_seqlens, ~tables.has_initial_state)
    if not tables.track:
        return requests, None
    slots = torch.where(tables.track_mode != 0, tables.track_dst, -1)
    rows = torch.arange(len(slots), device=slots.device)
    return requests, _snapshots(requests, rows, tables.track_conv_start, slots, inputs, tokens)


def _keep(snapshots: _Snapshots | None, x: Tensor, weight: Tensor, conv_states: Tensor) -> dict[str, Any]:
    """Writes the convolution's states, and returns the options with which the recurrence writes its own."""
    if snapshots is None:
        return {}
    recurrent.convolve(x[snapshots.window_tokens], weight, None, conv_states, snapshots.windows)
    return {"snapshot_slots": snapshots.table, "snapshot_interval": _SNAPSHOT_INTERVAL}


def _holds_only_states(cache: Any) -> bool:
    return all(getattr(cache, name, None) is None for name in _REPLAY_BUFFERS)


def _cache_if_served(backend: Any, layer: Any) -> Any:
    has_other_work = any(getattr(backend, name, None) is not None for name in ("mis_metadata", "accept_count"))
    if not hasattr(layer, "neve_rule") or has_other_work:
        return None
    find = backend.req_to_token_pool.mamba2_layer_cache if _IS_BEFORE_1_0 else backend.state_layer_cache
    return cache if _holds_only_states(cache := find(layer.layer_id)) else None


def _conv_states(layer: Any, cache: Any) -> Tensor:
    pool: Tensor = cache.conv[0]
    return pool.mT if layer.neve_rule == "delta" else pool


def _delta_layer(layer: Any, cache: Any, x: Tensor, a: Tensor, b: Tensor, requests: Requests, **options: Any) -> Tensor:
    return recurrent.conv_delta_rule(
        x, layer.conv_weights, layer.bias, _conv_states(layer, cache), cache.temporal, requests,
        **recurrent.raw_gates(layer, a, b, len(x)), batch_invariant=layer.neve_batch_invariant, **options,
    )[None]  # fmt: skip


def _leave(theirs: Any, backend: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
    if hasattr(layer, "neve_rule"):
        recurrent.report_step_left()
    return theirs(backend, layer, *arguments, **options)


def _decode(
    theirs: Any, backend: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **others: Any
) -> Any:
    cache, slots = _cache_if_served(backend, layer), backend.forward_metadata.mamba_cache_indices
    # Qwen3.5 may hand over both its projections whole, and then wants its norm's gate back.
    is_whole = isinstance(mixed_qkv, tuple)
    if cache is None or len(slots) != len(x := mixed_qkv[0] if is_whole else mixed_qkv):
        return _leave(theirs, backend, layer, forward_batch, mixed_qkv, a, b, **others)
    if is_whole:
        (x, z), (b, a) = x.split([layer.q_dim + layer.k_dim + layer.v_dim, layer.v_dim], 1), mixed_qkv[1].chunk(2, 1)
    out = _delta_layer(layer, cache, x, a, b, Requests(slots))
    backend._track_mamba_state_decode(forward_batch, cache.conv[0], cache.temporal, slots, layer.layer_id)
    return (out, z.unflatten(1, (-1, layer.head_v_dim))) if is_whole else out


def _extend(
    theirs: Any, backend: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **others: Any
) -> Any:
    mode = getattr(forward_batch, "logical_forward_mode", forward_batch.forward_mode)
    if not mode.is_extend_without_speculative() or (cache := _cache_if_served(backend, layer)) is None:
        return _leave(theirs, backend, layer, forward_batch, mixed_qkv, a, b, **others)
    batch, conv_states, is_kimi = backend.forward_metadata, _conv_states(layer, cache), layer.neve_rule != "delta"
    sizes = conv_states.shape[1], len(mixed_qkv)
    if (tables := getattr(backend, "prefill_graph_metadata", None)) is None:
        requests, snapshots = recurrent.once_a_step(
            batch, layer, lambda: _prompts(batch, forward_batch.extend_prefix_lens > 0, *sizes)
        )
    else:
        if is_kimi:
            importlib.import_module(_GRAPH_EVENTS).capture_layer_wait(layer.layer_id)
        requests, snapshots = recurrent.once_a_step(batch, layer, lambda: _prompts_in_graph(tables, *sizes))
    options = _keep(snapshots, mixed_qkv, layer.conv_weights, conv_states)
    if (out := others.get("linear_attn_output")) is not None:
        options["out"] = out[0]
    # There beta comes after its sigmoid, and neve takes both gates raw or neither.
    beta = b.logit() if is_kimi and _IS_BEFORE_1_0 else b
    return _delta_layer(layer, cache, mixed_qkv, a, beta, requests, **options)


def _mamba(mixer: Any, *, batch_invariant: bool, **call: Any) -> Any:
    batch, cache, tokens = call["metadata"], call["layer_cache"], len(call["hidden_states"])
    slots, prompts = batch.mamba_cache_indices, batch.num_prefills
    is_uniform = len(slots) == (prompts or tokens)
    if batch.is_target_verify or not is_uniform or not _holds_only_states(cache):
        recurrent.report_step_left()
        return type(mixer).forward(mixer, **call)
    projected = mixer.in_proj(call["hidden_states"])[0]
    if (factors := call.get("mup_vector")) is not None:
        projected = projected * factors
    widths = [width // mixer.tp_size for width in (mixer.intermediate_size, mixer.conv_dim, mixer.num_heads)]
    (gate, xbc, dt), conv_states = projected.split(widths, 1), cache.conv[0].mT
    requests, snapshots = Requests(slots), None
    if prompts > 0:
        requests, snapshots = recurrent.once_a_step(
            batch, mixer, lambda: _prompts(batch, batch.mixed_metadata.has_initial_states, conv_states.shape[1], tokens)
        )
    options = _keep(snapshots, xbc, mixer.conv1d.weight, conv_states)
    y = recurrent.scan(
        mixer, xbc, dt, conv_states, cache.temporal, requests, batch_invariant=batch_invariant, **options
    )
    result = mixer.out_proj(mixer.norm(y.flatten(1), gate))[0]
    if (output := call.get("output")) is not None:
        output[:tokens] = result
    # The other results are the states that SGLang would still have to keep.
    return (result, None) if _IS_BEFORE_1_0 else (result, None, None)
