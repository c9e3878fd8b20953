"""vLLM's gated delta rule, Kimi's delta attention and Mamba-2, between their projections and their norms.

A step that verifies drafts is left to vLLM.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadataBuilder

import neve
from neve.engines import recurrent
from neve.engines.recurrent import Requests

_LAYERS = "vllm.model_executor.layers.mamba"
_QWEN = f"{_LAYERS}.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention"
_KIMI = f"{_LAYERS}.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention"
_MAMBA = f"{_LAYERS}.mamba_mixer2.MambaMixer2"
_MAY_DRAFT_NOTHING = "ngram", "ngram_gpu", "suffix"


def take(module: Any, config: Any) -> None:
    kind = torch.typename(type(module))
    if kind == _QWEN:
        layer = "delta", module.conv1d.weight, module.activation, module.head_k_dim, module.head_v_dim
        _replace(module, config, layer, "_forward_core", _qwen)
    elif kind == _KIMI:
        layer = "channel_delta", module.q_conv1d.weight, "silu", module.head_dim, module.head_dim
        _replace(module, config, layer, "_forward", _kimi)
    elif kind == _MAMBA and not config.mamba_config.enable_stochastic_rounding:
        layer = "scan", module.conv1d.weight, module.activation, module.ssm_state_size, module.head_dim
        _replace(module, config, layer, "conv_ssm_forward", _mamba)


def _replace(
    module: Any, config: Any, layer: tuple[str, Any, str, int, int], name: str, ours: Callable[..., None]
) -> None:
    # In that mode vLLM keeps a state for every block of a prompt.
    if config.cache_config.mamba_cache_mode == "all":
        return
    if not recurrent.take(*layer, config.model_config.dtype, module.get_state_dtype()):
        return
    if (method := getattr(config.speculative_config, "method", None)) in _MAY_DRAFT_NOTHING:
        raise neve.UnsupportedError(
            f"with drafts by {method!r}, vLLM's recurrent layers go on from a stale state after a step without drafts, "
            "and its tokens are wrong: draft with MTP or EAGLE"
        )
    theirs = getattr(module, name)
    _watch_builder(Mamba2AttentionMetadataBuilder if ours is _mamba else GDNAttentionMetadataBuilder)

    def forward(module: Any, *arguments: Any, **options: Any) -> None:
        # There is no batch while vLLM measures its memory. It would tune its own kernels then, which only drafts need.
        batch = (get_forward_context().attn_metadata or {}).get(module.prefix)
        if config.speculative_config is not None and (batch is None or batch.num_accepted_tokens is not None):
            recurrent.report_step_left()
            theirs(*arguments, **options)
        elif batch is not None:
            ours(module, batch, *arguments, **options)

    setattr(module, name, types.MethodType(forward, module))


@functools.cache
def _watch_builder(kind: Any) -> None:
    """vLLM runs prompts of one token under its graphs for decoding, so there they must be told by their length."""
    build = kind.build

    def build_with_lengths(
        builder: Any, common_prefix_len: int, common_attn_metadata: Any, *others: Any, **options: Any
    ) -> Any:
        common = common_attn_metadata
        if common.max_query_len == 1 and common.is_prefilling is not None and not builder.use_spec_decode:
            # For a batch with prompts, the builder would not refresh the slots that those graphs read.
            common = common.replace(is_prefilling=torch.zeros_like(common.is_prefilling))
        batch = build(builder, common_prefix_len, common, *others, **options)
        batch.seq_lens = common.seq_lens
        return batch

    kind.build = build_with_lengths


def _decoding(batch: Any, slots: Tensor, count: int) -> Requests:
    return Requests(slots[:count] - 1, fresh=batch.seq_lens[:count] == 1)


def _pools(module: Any) -> tuple[Tensor, Tensor]:
    """Without slot 0, which is vLLM's padding and must not be written."""
    conv_states, states = module.kv_cache
    return (conv_states.mT if is_conv_state_dim_first() else conv_states)[1:], states[1:]


def _delta_requests(module: Any, batch: Any) -> Requests:
    def make() -> Requests:
        slots = batch.non_spec_state_indices_tensor
        if batch.num_prefills > 0:
            return Requests(slots - 1, batch.non_spec_query_start_loc, ~batch.has_initial_state)
        return _decoding(batch, slots, batch.num_actual_tokens)

    return recurrent.once_a_step(batch, module, make)


def _qwen(module: Any, batch: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    (conv_states, states), requests, tokens = _pools(module), _delta_requests(module, batch), batch.num_actual_tokens
    recurrent.conv_delta_rule(
        mixed_qkv[:tokens], module.conv1d.weight, module.conv1d.bias, conv_states, states, requests,
        **recurrent.raw_gates(module, a, b, tokens), out=core_attn_out[:tokens],
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )  # fmt: skip


def _kimi(
    module: Any, batch: Any, q_proj_states: Tensor, k_proj_states: Tensor, v_proj_states: Tensor, g1: Tensor,
    beta: Tensor, core_attn_out: Tensor,
) -> None:  # fmt: skip
    (conv_states, states), requests, tokens = _pools(module), _delta_requests(module, batch), batch.num_actual_tokens
    inputs, convs = (q_proj_states, k_proj_states, v_proj_states), (module.q_conv1d, module.k_conv1d, module.v_conv1d)
    q, k, v = (
        recurrent.convolve(x[:tokens], conv.weight, conv.bias, pool, requests).unflatten(1, (-1, module.head_dim))
        for x, conv, pool in zip(inputs, convs, conv_states.chunk(3, 2), strict=True)
    )
    # g is raw, and neve takes both gates raw or neither.
    gates = recurrent.raw_gates(module, g1, beta.logit(), tokens)
    neve.gated_delta_rule_(
        q, k, v, states=states.mT, **gates, **requests._asdict(), out=core_attn_out[0, :tokens],
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )  # fmt: skip


def _mamba_requests(batch: Any) -> dict[tuple[int, int], Requests]:
    """By the span of their tokens."""
    decoded, found = batch.num_decode_tokens, {}
    if decoded > 0:
        found[0, decoded] = _decoding(batch, batch.state_indices_tensor_d[:, 0], decoded)
    if batch.num_prefills > 0:
        prompts = Requests(batch.state_indices_tensor_p - 1, batch.query_start_loc_p, ~batch.has_initial_states_p)
        found[decoded, decoded + batch.num_prefill_tokens] = prompts
    return found


def _mamba(module: Any, batch: Any, projected_states: Tensor, output: Tensor) -> None:
    widths = module.tped_intermediate_size, module.tped_conv_size, module.tped_dt_size
    for (first, end), requests in recurrent.once_a_step(batch, module, lambda: _mamba_requests(batch)).items():
        _, xbc, dt = projected_states[first:end].split(widths, 1)
        recurrent.scan(
            module, xbc, dt, *_pools(module), requests, out=output[first:end].unflatten(1, (-1, module.head_dim)),
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )  # fmt: skip
