"""The adapters of FlashInfer's, flash-linear-attention's, causal-conv1d's and mamba-ssm's recurrent layers."""

import itertools
from dataclasses import replace

import pytest
import torch

import neve
from neve.compat import causal_conv1d, fla, flashinfer, mamba_ssm
from tests.support.memory import assert_same_bits
from tests.support.recurrent import BF16, draw_layer, offsets_of

SIZES = {"key_dim": 16, "value_dim": 8}


def rows_of(layer, device, batch=None):
    rows = [x.to(device) for x in (layer.q, layer.k, layer.v, layer.g, layer.beta)]
    return rows if batch is None else [x.unflatten(0, (batch, -1)) for x in rows]


def assert_requests_match(layer, lengths, out, after, before):
    """States are `[requests, heads, Dk, Dv]`, or `after` has the last few of each."""
    offsets, out = offsets_of(lengths), out.reshape(layer.v.shape)
    for request, (first, end) in enumerate(itertools.pairwise(offsets)):
        last_states = after[request] if after.dim() == 5 else after[request, None]
        layer.tokens(first, end).assert_matches(out[first:end], last_states, before[request])


@pytest.mark.parametrize("rule", ["delta", "channel_delta"])
@pytest.mark.parametrize("kind", ["chunk", "fused_recurrent"])
def test_fla_with_a_batch_and_with_packed_raw_gates(device, rule, kind):
    function = getattr(fla.ops, f"{kind}_{'gated_delta_rule' if rule == 'delta' else 'kda'}")
    layer = draw_layer(rule, 40, **SIZES)
    before, options = layer.draw_states(2), {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    given = before.to(device, copy=True)
    q, k, v, g, beta = rows_of(layer.with_final_gates(), device, 2)
    assert_requests_match(layer, [20, 20], *function(q, k, v, g=g, beta=beta, initial_state=given, **options), before)
    assert_same_bits(given, before)

    options |= {"A_log": layer.a_log.to(device), "dt_bias": layer.dt_bias.flatten().to(device), "state_v_first": True}
    options |= {"use_gate_in_kernel": True, "cu_seqlens": offsets_of([3, 37]).to(device)}
    q, k, v, g, logits = rows_of(layer, device, 1)
    for given in ({"beta": logits, "use_beta_sigmoid_in_kernel": True}, {"beta": logits.float().sigmoid()}):
        out, after = function(q, k, v, g=g, **given, **options)
        assert_requests_match(layer, [3, 37], out, after.mT, 0 * before)


def test_fla_with_a_bounded_gate_and_negative_eigenvalues(device):
    layer = draw_layer("channel_delta", 20, **SIZES)
    bounded = -5 * (layer.a_log.exp()[:, None] * (layer.g + layer.dt_bias)).sigmoid()
    expected = replace(layer, g=bounded, beta=2 * layer.beta.float().sigmoid(), a_log=None)
    out, after = fla.ops.chunk_kda(
        *rows_of(layer, device, 1), output_final_state=True, use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True,
        A_log=layer.a_log.to(device), dt_bias=layer.dt_bias.to(device), safe_gate=True, lower_bound=-5.0,
        use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True,
    )  # fmt: skip
    assert_requests_match(expected, [20], out, after, 0 * layer.draw_states(1))


def test_flas_gated_norm_keeps_a_weight_and_has_no_gradient(device):
    norm, (x, gate) = fla.modules.FusedRMSNormGated(16, device=device), torch.randn(2, 5, 16, device=device)
    torch.nn.init.normal_(norm.weight)
    out = norm(x, gate)
    torch.testing.assert_close(out, torch.rms_norm(x, [16], norm.weight, 1e-5) * gate * gate.sigmoid())
    with pytest.raises(neve.UnsupportedError, match="has no gradient"):
        out.sum().backward()


def test_flashinfers_prefill_as_vllm_calls_it_and_on_a_pool(device):
    layer = draw_layer("delta", 40, **SIZES)
    before, options = layer.draw_states(2), {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    q, k, v, g, beta = rows_of(layer.with_final_gates(), device)
    options["cu_seqlens"] = offsets_of([3, 37]).to(device)
    given = before.mT.contiguous().to(device)
    out, after = flashinfer.gdn_prefill.chunk_gated_delta_rule(q, k, v, g.exp(), beta, initial_state=given, **options)
    assert_requests_match(layer, [3, 37], out, after.mT, before)

    pool, slots = torch.cat([given, given.flip(0)]), torch.tensor([3, 2], device=device)
    for written in (torch.zeros_like(pool), pool):
        out, after = flashinfer.chunk_gated_delta_rule(
            q,
            k,
            v,
            g,
            beta,
            initial_state=pool,
            output_state=written,
            state_indices=slots,
            gate_domain="log",
            **options,
        )
        assert after is written
        assert_requests_match(layer, [3, 37], out, written[slots].mT, before)
    assert_same_bits(pool[:2], given)
    with pytest.raises(neve.UnsupportedError, match="checkpoint_every_n_tokens"):
        flashinfer.chunk_gated_delta_rule(q, k, v, checkpoint_every_n_tokens=64, **options)


def test_flashinfers_decoding_in_either_layout(device):
    layer = draw_layer("delta", 2, **SIZES)
    (q, k, v, a, b), before = rows_of(layer, device, 2), layer.draw_states(2)
    gates = layer.a_log.to(device), a, layer.dt_bias.to(device), b
    out, after = flashinfer.gdn_decode.gated_delta_rule_decode(q, k, v, before.to(device, copy=True), *gates)
    assert_requests_match(layer, [1, 1], out, after, before)
    pool, slots = before.flip(0).mT.contiguous().to(device), torch.tensor([1, 0], device=device)
    out, _ = flashinfer.gdn_decode.gated_delta_rule_decode_pretranspose(
        q, k, v, None, *gates, initial_state=pool, initial_state_indices=slots
    )
    assert_requests_match(layer, [1, 1], out, pool[slots].mT, before)


@pytest.mark.parametrize("updates", [False, True])
def test_flashinfers_drafts_fill_a_buffer(device, updates):
    layer = draw_layer("delta", 6, **SIZES)
    (q, k, v, a, b), before = rows_of(layer, device, 2), layer.draw_states(2)
    pool, slots = before.mT.contiguous().to(device), torch.arange(2, device=device)
    buffer = pool.new_zeros(3, 5, *pool.shape[1:])
    out, _ = flashinfer.gdn_decode.gated_delta_rule_mtp(
        q, k, v, pool, slots, layer.a_log.to(device), a, layer.dt_bias.to(device), b,
        intermediate_states_buffer=buffer[:, :3], disable_state_update=not updates,
    )  # fmt: skip
    assert_requests_match(layer, [3, 3], out, buffer[:2, :3].mT, before)
    assert_same_bits(pool, buffer[:2, 2] if updates else before.mT)
    assert not buffer[2].any() and not buffer[:, 3:].any()


def convolved(x, weight):
    return torch.nn.functional.conv1d(x, weight[:, None], groups=len(weight))


def test_causal_conv1d_with_states_and_with_packed_sequences(device):
    history, weight = torch.randint(-4, 5, (2, 24, 13)).float(), torch.randint(-3, 4, (24, 4)).float()
    x, on_device = history.to(device, BF16), weight.to(device, BF16)
    out, last = causal_conv1d.causal_conv1d_fn(
        x[..., 3:10], on_device, initial_states=x[..., :3], return_final_states=True
    )
    pool, slots = last.flip(0), torch.tensor([1, 0], device=device)
    one = causal_conv1d.causal_conv1d_update(x[..., 10], pool, on_device, conv_state_indices=slots)
    two = causal_conv1d.causal_conv1d_update(x[..., 11:], pool, on_device, conv_state_indices=slots)
    assert torch.equal(torch.cat([out, one[..., None], two], 2).float().cpu(), convolved(history, weight))
    assert torch.equal(pool[slots], x[..., -3:])

    seq_idx = torch.tensor([[0] * 5 + [1] * 8, [1] * 11 + [-1] * 2], device=device)
    parts = [*history[0].split([5, 8], 1), history[1, :, :11], torch.zeros(24, 2)]
    expected = torch.cat([convolved(torch.nn.functional.pad(part, (3, 0)), weight) for part in parts], 1)
    out = causal_conv1d.causal_conv1d_fn(x, on_device, seq_idx=seq_idx)
    assert torch.equal(torch.cat([*out], 1).float().cpu(), expected)


def test_mambas_scan_of_packed_sequences_and_its_update(device):
    layer, kernels = draw_layer("scan", 42, **SIZES), mamba_ssm.ops.triton
    rates, d, dt_bias = (x.to(device) for x in (-layer.a_log.exp(), layer.skip, layer.dt_bias))
    c, b, x, dt, _ = rows_of(prompts := layer.tokens(0, 40), device, 1)
    out, final, each = kernels.ssd_combined.mamba_chunk_scan_combined(
        x, dt, rates, b, c, 128, d, dt_bias=dt_bias, seq_idx=torch.tensor([[0] * 3 + [1] * 37], device=device),
        dt_softplus=True, return_final_states=True, return_varlen_states=True,
    )  # fmt: skip
    assert_requests_match(prompts, [3, 37], out, each.mT, 0 * layer.draw_states(2))
    assert_same_bits(final, each[1:])

    (c, b, x, dt, _), before = rows_of(steps := layer.tokens(40, 42), device), each.mT.cpu().clone()
    dt, d, dt_bias = (own[..., None].expand(*own.shape, 8) for own in (dt, d, dt_bias))
    update, rates = kernels.selective_state_update.selective_state_update, rates[:, None, None].expand(each.shape[1:])
    out = update(each, x, dt, rates, b, c, d, dt_bias=dt_bias, dt_softplus=True)
    assert_requests_match(steps, [1, 1], out, each.mT, before)
    with pytest.raises(neve.UnsupportedError, match="A must be expanded from one number for each head"):
        update(each, x, dt, rates.contiguous(), b, c, dt_softplus=True)
