"""The fused operator against its two parts, which their own tests hold against float64."""

import pytest
import torch

import neve
from tests.support.memory import Embedded, assert_same_bits, poisoned_allocations
from tests.support.recurrent import BF16, FP16, FP32, offsets_of

pytestmark = pytest.mark.curated


def draw(device, tokens, pool, *, key_heads=2, group=2, key_dim=128, value_dim=128, dtype=BF16, by_channel=False):
    heads = key_heads * group
    channels, decays = 2 * key_heads * key_dim + heads * value_dim, (heads, key_dim) if by_channel else (heads,)
    narrow = {
        "qkv": (tokens, channels), "conv_weight": (channels, 4), "conv_states": (pool, 3, channels),
        "g": (tokens, *decays), "beta": (tokens, heads),
    }  # fmt: skip
    wide = {"states": (pool, heads, key_dim, value_dim), "a_log": (heads,), "dt_bias": decays}
    return {
        name: torch.randn(shape, device=device).to(dtype if name in narrow else FP32)
        for name, shape in (narrow | wide).items()
    }


def in_parts(qkv, conv_weight, conv_states, states, slots, conv_bias=None, **others):
    requests = {name: others.get(name) for name in ("q_offsets", "fresh", "initial_slots")}
    rows = neve.causal_conv_(qkv, conv_weight, conv_states, slots, bias=conv_bias, activation="silu", **requests)
    _, heads, key_dim, value_dim = states.shape
    keys, v = rows.tensor_split([-heads * value_dim], 1)
    q, k = keys.unflatten(1, (2, -1, key_dim)).unbind(1)
    return neve.gated_delta_rule_(q, k, v.unflatten(1, (heads, -1)), states=states, slots=slots, **others)


def assert_equals_its_parts(call, steps=1):
    apart = call | {name: call[name].clone() for name in ("conv_states", "states")}
    for _ in range(steps):
        with poisoned_allocations():
            out = neve.conv_delta_rule_(**call)
        assert_same_bits(out, in_parts(**apart))
    assert_same_bits([call["conv_states"], call["states"]], [apart["conv_states"], apart["states"]])
    assert out.isfinite().all() and out.any()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("group", "key_dim", "value_dim"),
    [(1, 128, 128), (2, 128, 128), (3, 128, 128), (4, 128, 128), (5, 128, 128), (1, 8, 8), (3, 72, 40), (1, 256, 64)],
)
def test_decoding_at_any_heads(device, group, key_dim, value_dim, dtype):
    call = draw(device, 5, 7, group=group, key_dim=key_dim, value_dim=value_dim, dtype=dtype)
    assert_equals_its_parts(call | {"slots": torch.randperm(7, device=device)[:5]}, steps=4)


@pytest.mark.parametrize("weight_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("state_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("keys_last", [False, True])
@pytest.mark.parametrize(("channels_last", "margin"), [(True, 8), (False, 8), (True, 3), (False, 3)])
def test_decoding_in_any_layout_with_fresh_slots_padding_and_states_that_move(
    device, weight_dtype, state_dtype, keys_last, channels_last, margin
):
    call = draw(device, 5, 7)
    inputs, states = call["conv_states"], call["states"].to(state_dtype)
    inputs[1] = states[1] = torch.nan
    pool = Embedded(inputs if channels_last else inputs.mT.flatten(1), margin=margin)
    read, written = (torch.tensor(slots, device=device) for slots in ([0, 1, 2, 3, -1], [0, 1, 6, -1, 5]))
    call |= {
        "conv_states": pool.view if channels_last else pool.view.unflatten(1, (-1, 3)).mT,
        "states": states.mT if keys_last else states, "conv_weight": call["conv_weight"].to(weight_dtype),
        "conv_bias": call["qkv"][0].clone(), "slots": written, "initial_slots": read, "fresh": read == 1,
    }  # fmt: skip
    assert_equals_its_parts(call)
    pool.assert_guards_intact()


@pytest.mark.gpu
def test_no_block_reads_a_state_that_another_has_moved_on():
    call = draw("cuda", 7, 7, key_heads=16)
    assert_equals_its_parts(call | {"slots": torch.randperm(7, device="cuda")}, steps=200)


@pytest.mark.parametrize("by_channel", [False, True])
def test_prompts_with_snapshots(device, by_channel):
    call = draw(device, 120, 5, key_heads=1, by_channel=by_channel)
    indices = {"slots": [2, 0, 3], "q_offsets": offsets_of([1, 100, 17]), "snapshot_slots": [[-1], [4], [-1]]}
    assert_equals_its_parts(call | {name: torch.as_tensor(x, device=device) for name, x in indices.items()})


def test_what_does_not_fit_is_explained():
    call = draw("meta", 2, 3) | {"slots": torch.zeros(2, dtype=torch.int32, device="meta")}
    with pytest.raises(ValueError, match="conv_states must have the 3 slots of states, but it has 2"):
        neve.conv_delta_rule_(**call | {"conv_states": call["conv_states"][:2]})
    with pytest.raises(ValueError, match=r"qkv has 1024 channels\. The 3 heads of states take 384 for v"):
        neve.conv_delta_rule_(**call | {"states": call["states"][:, :3]})
