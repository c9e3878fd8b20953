"""The gated delta rule, with either kind of decay, and the selective scan."""

import itertools
from dataclasses import replace

import pytest
import torch

import neve
from tests.support.memory import Embedded, assert_same_bits, poisoned
from tests.support.recurrent import BF16, FP16, FP32, RULES, assert_batch_matches, draw_layer, offsets_of

pytestmark = pytest.mark.curated
every_rule = pytest.mark.parametrize("rule", RULES)
no_memcheck = pytest.mark.no_memcheck


def small_on_the_cpu(device):
    return {"key_dim": 16, "value_dim": 8} if device == "cpu" else {}


@every_rule
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_decoding_and_prompts_in_one_call(device, rule, dtype):
    lengths = [1, 33, 0, 16, 17, 1, 31, 32, 5, 300 if device != "cpu" else 65]
    assert_batch_matches(draw_layer(rule, sum(lengths), dtype=dtype, **small_on_the_cpu(device)), lengths, device)


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize(("key_dim", "value_dim"), [(8, 8), (64, 80), (96, 192), (128, 64), (136, 40), (256, 128)])
@pytest.mark.parametrize("keys_adjacent", [False, True])
def test_any_head_dims_with_either_side_contiguous(gpu, rule, key_dim, value_dim, keys_adjacent):
    layer = draw_layer(rule, 104, heads=3, key_heads=1, key_dim=key_dim, value_dim=value_dim)
    states = layer.draw_states(4)
    assert_batch_matches(layer, [3, 100, 1], gpu, states=states.mT.contiguous().mT if keys_adjacent else states)


@every_rule
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("keys_adjacent", [False, True])
def test_states_in_16_bits(device, rule, dtype, keys_adjacent):
    layer = draw_layer(rule, 44, dtype=dtype, **small_on_the_cpu(device))
    states = layer.draw_states(4, dtype)
    assert_batch_matches(layer, [1, 40, 3], device, states=states.mT.contiguous().mT if keys_adjacent else states)


@pytest.mark.parametrize("rule", RULES[:2])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_gates_that_come_ready(device, rule, dtype):
    layer = draw_layer(rule, 42, **small_on_the_cpu(device)).with_final_gates(dtype)
    assert_batch_matches(layer, [2, 40], device)


@pytest.mark.gpu
@no_memcheck
@every_rule
def test_more_prompts_than_the_gpu_has_blocks(gpu, rule):
    lengths = torch.randint(17, 90, (290,)).tolist()
    assert_batch_matches(draw_layer(rule, sum(lengths), heads=2, key_heads=1, key_dim=32, value_dim=72), lengths, gpu)


@every_rule
def test_a_prompt_cut_anywhere_gives_the_same_result(device, rule):
    layer = draw_layer(rule, 150, **small_on_the_cpu(device))
    before = layer.draw_states(1)
    for cuts in ([1], [31, 32, 33], [64], [17, 100, 149], range(10, 150, 10)):
        states, slot = before.to(device, copy=True), torch.tensor([0])
        spans = itertools.pairwise([0, *cuts, 150])
        outs = [layer.tokens(*span).run(states, slot, q_offsets=offsets_of([span[1] - span[0]])) for span in spans]
        layer.assert_matches(torch.cat(outs), states, before[0])


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 128), (64, 40), (256, 16)])
def test_long_prompts_with_few_heads_are_cut_into_parts(gpu, rule, key_dim, value_dim):
    lengths = [40, 2500, 1, 700]
    layer = draw_layer(rule, sum(lengths), heads=2, key_heads=1, key_dim=key_dim, value_dim=value_dim)
    # Without so slow a decay, a part would forget what the parts before it left.
    layer = replace(layer, a_log=torch.tensor([-9.0, -5.0]), beta=layer.beta - 5)
    assert_batch_matches(layer, lengths, gpu)


def hard_layer(rule, tokens, value_dim):
    """Each head has a regime of its own. In the last three, a key comes back many times."""
    a_logs = torch.tensor([5.0, -14.0, -40.0, -40.0, -40.0, -3.0])
    layer = draw_layer(rule, tokens, heads=6, key_heads=6, value_dim=value_dim)
    layer.k[:, 3] = layer.k[:1, 3].clone()
    layer.k[:, 4:] = layer.k[torch.randint(3, (tokens,)), 4:]
    layer.beta[:, 3] = 12
    layer.v.normal_()
    return replace(layer, a_log=a_logs)


@every_rule
def test_extreme_decays_and_repeated_keys(device, rule):
    tokens = 100 if device == "cpu" else 1000
    assert_batch_matches(hard_layer(rule, tokens, 8 if device == "cpu" else 128), [tokens], device)


@pytest.mark.gpu
@no_memcheck
@every_rule
def test_131072_tokens_stay_accurate_whole_and_in_parts(rule):
    layer = hard_layer(rule, 131072, 8)
    before, offsets = layer.draw_states(1), offsets_of([131072])
    states = before.repeat(2, 1, 1, 1).cuda()
    outs = [layer.run(states, torch.tensor([i]), q_offsets=offsets, batch_invariant=i == 0) for i in range(2)]
    # As further values of each head, both runs share one pass of the slow recurrence.
    both = replace(layer, v=layer.v.repeat(1, 1, 2))
    both.assert_matches(torch.cat(outs, 2), torch.cat([*states], 2)[None], before[0].repeat(1, 1, 2))


@pytest.mark.parametrize("rule", RULES[:2])
def test_a_decay_of_zero_forgets_the_state(device, rule):
    layer = draw_layer(rule, 60, **small_on_the_cpu(device)).with_final_gates()
    layer.g[[5, 6, 40]] = -torch.inf
    assert_batch_matches(layer, [10, 50], device)


@every_rule
def test_fresh_slots_and_padding(device, rule):
    lengths, slots = [1, 40, 1, 40, 0, 40], torch.tensor([0, 1, -1, 9, 2, 3])
    layer = draw_layer(rule, 2 + sum(lengths) + 3, **small_on_the_cpu(device))
    offsets = torch.cat([2 + offsets_of(lengths), torch.zeros(2, dtype=torch.int32)])
    for x in (layer.q, layer.k, layer.v, layer.g):
        x[:2] = x[43:84] = x[-3:] = torch.nan
    before = layer.draw_states(4)
    before[:3] = torch.nan
    states, fresh = before.to(device, copy=True), torch.tensor([True] * 5 + [False] * 3)
    out = layer.run(states, torch.cat([slots, slots[:2]]), q_offsets=offsets, fresh=fresh)
    for request, start in ((0, torch.zeros_like(before[0])), (1, torch.zeros_like(before[0])), (5, before[3])):
        first, end = offsets[request : request + 2]
        layer.tokens(first, end).assert_matches(out[first:end], states[slots[request], None], start)
    assert not out[:2].any() and not out[43:84].any() and not out[-3:].any()
    assert states[2].isnan().all()


@every_rule
@pytest.mark.parametrize("kept", [4, 20])
def test_the_states_after_the_last_tokens_are_kept(device, rule, kept):
    lengths = [4, 2, 9, 35, 19, *([2100] if device != "cpu" else [])]
    layer = draw_layer(rule, sum(lengths), heads=2, **small_on_the_cpu(device))
    before, offsets = layer.draw_states(len(lengths) * kept), offsets_of(lengths)
    slots, states = torch.randperm(len(before)).view(-1, kept), before.to(device, copy=True)
    out = layer.run(states, slots, q_offsets=offsets, initial_slots=slots[:, 2])
    for own, length, first in zip(slots, lengths, offsets, strict=False):
        last_states = states.cpu()[own[:length]]
        layer.tokens(first, first + length).assert_matches(out[first : first + length], last_states, before[own[2]])
        assert_same_bits(states.cpu()[own[length:]], before[own[length:]])


@every_rule
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_snapshots_for_a_prefix_cache(device, rule, dtype):
    lengths = [5, 130, 64, 2200 if device != "cpu" else 200]
    layer = draw_layer(rule, sum(lengths), heads=2, dtype=dtype, **small_on_the_cpu(device))
    before, offsets, snapshots = layer.draw_states(20), offsets_of(lengths), torch.full((4, 20), -1)
    wanted = {(1, 0): 12, (1, 1): 13, (2, 0): 14, (3, 2): 15, **({(3, 19): 16} if device != "cpu" else {})}
    for place, slot in (wanted | {(0, 0): 17, (1, 2): 18, (3, 0): 20}).items():
        snapshots[place] = slot
    states, slots = before.to(device, copy=True), torch.arange(12).view(4, 3)
    layer.run(states, slots, q_offsets=offsets, snapshot_slots=snapshots)
    for (request, column), slot in wanted.items():
        prefix = layer.tokens(offsets[request], offsets[request] + 64 * (column + 1))
        prefix.assert_matches(None, states[slot, None], before[3 * request])
    assert_same_bits(states[17:], before[17:])


@every_rule
def test_requests_may_start_from_one_state_and_leave_it_alone(device, rule):
    layer = draw_layer(rule, 43, **small_on_the_cpu(device))
    before = layer.draw_states(1)
    states, nowhere = before.to(device, copy=True), torch.tensor([-1, -1])
    out = layer.run(states, nowhere, q_offsets=offsets_of([3, 40]), initial_slots=nowhere + 1)
    assert_same_bits(states, before)
    copies = before.repeat(2, 1, 1, 1).to(device)
    assert_same_bits(out, layer.run(copies, torch.arange(2), q_offsets=offsets_of([3, 40])))
    layer.tokens(3, 43).assert_matches(out[3:], copies[1:], before[0])


@pytest.mark.gpu
@every_rule
def test_batch_invariant_requests_keep_their_bits(gpu, rule):
    lengths = [3000, 7, 100, *[60] * 40]
    layer = draw_layer(rule, sum(lengths))
    before, offsets = layer.draw_states(len(lengths)), offsets_of(lengths)
    together, alone = before.to(gpu, copy=True), before.to(gpu, copy=True)
    out = layer.run(together, torch.arange(len(lengths)), q_offsets=offsets, batch_invariant=True)
    for slot, (first, end) in enumerate(itertools.pairwise(offsets[:5].tolist())):
        options = {"q_offsets": offsets_of([end - first]), "batch_invariant": True, "max_q_len": 1}
        own = layer.tokens(first, end).run(alone, torch.tensor([slot]), **options)
        assert_same_bits([own, alone[slot]], [out[first:end], together[slot]])


@pytest.mark.gpu
@every_rule
def test_a_hint_that_is_too_small_costs_only_time(gpu, rule):
    assert_batch_matches(draw_layer(rule, 101), [100, 1], gpu, max_q_len=2)


@pytest.mark.gpu
@every_rule
def test_a_nan_stays_in_its_request(gpu, rule):
    layer, offsets = draw_layer(rule, 120), offsets_of([40, 40, 40])
    clean = layer.draw_states(3).to(gpu)
    spoiled = clean.clone()
    expected = layer.run(clean, torch.arange(3), q_offsets=offsets)
    for x in (layer.q, layer.k, layer.v, layer.g, layer.beta):
        x[40:80] = torch.nan
    out = layer.run(spoiled, torch.arange(3), q_offsets=offsets)
    assert_same_bits([out[:40], out[80:], spoiled[::2]], [expected[:40], expected[80:], clean[::2]])
    assert out[40:80].isnan().all()


@pytest.mark.parametrize("length", [5, 128])
def test_orthogonal_keys_store_and_replace_values_exactly(device, length):
    keys, asked = torch.randint(16, (2, length))
    v = torch.randint(-9, 10, (length, 1, 64)).to(device, BF16)
    q, k = (torch.eye(16)[ids, None].to(v) for ids in (asked, keys))
    table, expected = torch.zeros(16, 64).to(v), []
    for key, question, value in zip(keys, asked, v, strict=True):
        table[key] = value
        expected.append(table[question, None].clone())
    states, out = (
        Embedded(torch.zeros(1, 1, 16, 64, device=device)),
        Embedded(poisoned(v.shape, BF16, device), margin=3),
    )
    g, offsets = torch.zeros(length, 1, device=device), offsets_of([length]).to(device)
    options = {"normalize": False, "scale": 1.0, "q_offsets": offsets, "out": out.view}
    neve.gated_delta_rule_(q, k, v, g, g + 1, states.view, offsets[:1], **options)
    assert torch.equal(out.view, torch.stack(expected)) and torch.equal(states.view[0, 0], table.float())
    states.assert_guards_intact(), out.assert_guards_intact()


@pytest.mark.parametrize("length", [1, 40])
def test_the_scans_step_is_clamped(device, length):
    layer = draw_layer("scan", length, dtype=FP16, **small_on_the_cpu(device))
    before = layer.draw_states(1)
    states = before.to(device, copy=True)
    out = layer.run(states, torch.tensor([0]), q_offsets=offsets_of([length]), dt_min=0.5, dt_max=0.9)
    low, high = torch.tensor([0.5, 0.9], dtype=torch.float64).expm1().log()
    clamped = (layer.g.double() + layer.dt_bias).clamp(low, high) - layer.dt_bias
    replace(layer, g=clamped).assert_matches(out, states, before[0])


@pytest.mark.parametrize("length", [1, 40])
def test_the_scan_takes_mambas_a_as_it_is(device, length):
    layer = draw_layer("scan", length, dtype=FP16, **small_on_the_cpu(device))
    before, as_mamba = layer.draw_states(1), replace(layer, a_log=-layer.a_log.float().exp())
    states = before.to(device, copy=True)
    out = as_mamba.run(states, torch.tensor([0]), q_offsets=offsets_of([length]), exponentiated=True)
    layer.assert_matches(out, states, before[0])


def arguments_on(device, **changes):
    shapes = {"q": (5, 2, 16), "k": (5, 2, 16), "v": (5, 4, 8), "g": (5, 4), "beta": (5, 4), "states": (7, 4, 16, 8)}
    given = {
        name: torch.zeros(x, device=device) if isinstance(x, tuple) else x for name, x in (shapes | changes).items()
    }
    return {"slots": torch.zeros(5, dtype=torch.int32, device=device)} | given


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": (5, 3, 8)}, "the 3 heads of v must be a multiple of the 2 of k"),
        ({"states": (7, 4, 8, 16)}, r"states must have shape \[7, 4, 16, 8\]"),
        ({"g": (5, 4, 8)}, r"g must have shape \[5, 4, 16\]"),
        ({"dt_bias": (4,)}, "dt_bias is added to a raw g, so it needs a_log"),
        ({"slots": torch.zeros(2, dtype=torch.int32)}, "slots has 2 requests and v 5 tokens, so q_offsets must say"),
        ({"slots": torch.zeros(5, 0, dtype=torch.int32)}, "slots must have at least one column"),
        ({"fresh": torch.zeros(4, dtype=torch.bool)}, r"fresh must have shape \[5\]"),
        ({"snapshot_interval": 48}, "snapshot_interval must be a positive multiple of 32, not 48"),
        ({"max_q_len": -1}, "max_q_len must be at least 0"),
    ],
)
def test_a_malformed_call_is_explained(changes, message):
    with pytest.raises(ValueError, match=message):
        neve.gated_delta_rule_(**arguments_on("cpu", **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": (5, 4, 12), "states": (7, 4, 16, 12)}, "the head dim of v is 12; on a GPU it must be a multiple of 8"),
        ({"q": (5, 2, 264), "k": (5, 2, 264), "states": (7, 4, 264, 8)}, "the head dim of k is 264; .* up to 256"),
        (
            {"states": torch.zeros(7, 4, 16, 9, device="meta")[..., :8]},
            "every row of states must start on a multiple of 4",
        ),
    ],
)
def test_a_call_past_a_gpus_limits_is_refused(changes, message):
    with pytest.raises(neve.UnsupportedError, match=message):
        neve.gated_delta_rule_(**arguments_on("meta", **changes))
