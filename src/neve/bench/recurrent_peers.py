"""The peers' calls of the recurrent layers. Each gets its states without a gather, and its indices ready-made."""

import types

import torch
from torch import Tensor

from neve.bench.recurrent import Inputs, RowInputs
from neve.bench.timing import Call, compiled_for

_MAMBA_CHUNK = 128


def _by_request(inputs: Inputs, *tensors: Tensor) -> list[Tensor]:
    return [x.unflatten(0, (inputs.case.requests, inputs.case.length)) for x in tensors]


def flashinfer(inputs: Inputs, backend: str) -> Call:
    from flashinfer import gdn_decode, gdn_prefill

    states, length = inputs.states[1:], inputs.case.length
    if inputs.is_prompt:
        (g, beta), offsets = inputs.gates(), inputs.offsets.long()
        rows = inputs.q, inputs.k, inputs.v, g.exp(), beta
        return lambda: gdn_prefill.chunk_gated_delta_rule(
            *rows, initial_state=states, output_final_state=True, cu_seqlens=offsets, max_seqlen=length, backend=backend
        )[0]
    q, k, v, a, b = _by_request(inputs, inputs.q, inputs.k, inputs.v, inputs.a, inputs.b)
    gates = inputs.a_log, a, inputs.dt_bias, b
    if length == 1:
        return lambda: gdn_decode.gated_delta_rule_decode_pretranspose(q, k, v, states, *gates, backend=backend)[0]
    pool = inputs.states, inputs.slots
    return lambda: gdn_decode.gated_delta_rule_mtp(q, k, v, *pool, *gates, disable_state_update=False)[0]


def fla(inputs: Inputs) -> Call:
    from fla.ops import gated_delta_rule, kda

    if inputs.case.kind == "kda":
        function = kda.chunk_kda if inputs.is_prompt else kda.fused_recurrent_kda
    elif inputs.is_prompt:
        function = gated_delta_rule.chunk_gated_delta_rule
    else:
        function = gated_delta_rule.fused_recurrent_gated_delta_rule
    g, beta = inputs.gates()
    q, k, v, g, beta = _by_request(inputs, inputs.q, inputs.k, inputs.v, g, beta.to(inputs.v.dtype))
    options = {"initial_state": inputs.states[1:], "output_final_state": True, "state_v_first": True}
    return lambda: function(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=not inputs.is_prompt, **options)[0]


def vllm_scan(inputs: Inputs) -> Call:
    from vllm.model_executor.layers.mamba.ops import mamba_ssm, ssd_combined

    case, x, states, out = inputs.case, inputs.v, inputs.states, torch.empty_like(inputs.v)
    rates, skip = -inputs.a_log.exp(), torch.ones_like(inputs.a_log)

    def decode() -> Tensor:
        dt, d, dt_bias = (y[..., None].expand(*y.shape, case.value_dim) for y in (inputs.a, skip, inputs.dt_bias))
        mamba_ssm.selective_state_update(
            states, x, dt, rates[:, None, None].expand(states.shape[1:]), inputs.k, inputs.q, d, dt_bias,
            dt_softplus=True, state_batch_indices=inputs.slots, out=out,
        )  # fmt: skip
        return out

    starts = torch.arange(0, case.tokens + 1, _MAMBA_CHUNK).to(inputs.offsets)
    chunks = inputs.offsets, starts, inputs.offsets[1:] // _MAMBA_CHUNK - 1, starts[:-1] // case.length

    def prefill() -> Tensor:
        ssd_combined.mamba_chunk_scan_combined_varlen(
            x, inputs.a, rates, inputs.k, inputs.q, _MAMBA_CHUNK, *chunks, out, D=skip, dt_bias=inputs.dt_bias,
            initial_states=states[1:], dt_softplus=True, state_dtype=states.dtype,
        )  # fmt: skip
        return out

    return prefill if inputs.is_prompt else decode


def vllm_conv(inputs: RowInputs, **decode_options: bool) -> Call:
    from vllm.model_executor.layers.mamba.ops import causal_conv1d
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    x, weight, states, slots = inputs.x, inputs.weight, inputs.states.mT, inputs.slots
    if inputs.case.length == 1:
        return lambda: causal_conv1d.causal_conv1d_update(x, states, weight, None, "silu", slots, **decode_options)
    planned = compute_causal_conv1d_metadata(inputs.offsets.cpu(), device=x.device)
    metadata = types.SimpleNamespace(
        **dict(zip(("nums_dict", "batch_ptr", "token_chunk_offset_ptr"), planned, strict=True))
    )
    continues = torch.ones_like(slots, dtype=torch.bool)
    return lambda: (
        causal_conv1d.causal_conv1d_fn(x.T, weight, None, states, inputs.offsets, slots, continues, metadata=metadata).T
    )


def _gated_norm(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    normalized = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], weight.float(), 1e-6)
    return (normalized * torch.nn.functional.silu(z.float())).to(x.dtype)


def compiled_norm(inputs: RowInputs) -> Call:
    norm = compiled_for(inputs.case.name, _gated_norm)
    return lambda: norm(inputs.x, inputs.z, inputs.weight)
