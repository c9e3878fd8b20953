import itertools

import pytest
import torch

import neve
from tests.support.accuracy import assert_within_bound
from tests.support.memory import Embedded, assert_same_bits, poisoned, poisoned_allocations
from tests.support.recurrent import BF16, FP16, FP32, FP64, offsets_of

pytestmark = pytest.mark.curated
LENGTHS = [1, 2, 3, 0, 4, 5, 16, 1, 37, 2]


def convolved(history, weight, bias, activation, dtype):
    """torch's convolution of one request, whose history starts W - 1 tokens before it."""
    history, weight, bias = (x if x is None else x.cpu().to(dtype) for x in (history, weight, bias))
    out = torch.nn.functional.conv1d(history.T, weight[:, None], bias, groups=len(weight)).T
    return torch.nn.functional.silu(out) if activation else out


def assert_convolved(out, history, weight, bias=None, activation=None):
    history = history[len(history) - len(out) - weight.shape[1] + 1 :]
    exact, plain = (convolved(history, weight, bias, activation, dtype) for dtype in (FP64, out.dtype))
    assert_within_bound(out.cpu(), exact, plain, slack=4 * torch.finfo(FP32).eps * exact.abs().max())


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    ("channels", "taps", "held", "channels_last", "activation"),
    [
        (1032, 4, 3, True, "silu"),
        (64, 4, 4, False, None),
        (77, 3, 2, True, "silu"),
        (8, 2, 3, False, None),
        (5, 1, 0, True, None),
    ],
)
def test_packed_requests_continue_from_their_states(device, dtype, channels, taps, held, channels_last, activation):
    x, weight = (torch.randn(shape).to(device, dtype) for shape in ((sum(LENGTHS), channels), (channels, taps)))
    before, bias = torch.randn(12, held, channels).to(x), torch.randn(channels, device=device).to(dtype).float()
    states = before.clone() if channels_last else before.mT.contiguous().mT
    slots, offsets = torch.randperm(12, device=device)[:10], offsets_of(LENGTHS).to(device)
    with poisoned_allocations():
        out = neve.causal_conv_(x, weight, states, slots, bias=bias, activation=activation, q_offsets=offsets)
    for slot, (first, end) in zip(slots, itertools.pairwise(offsets.tolist()), strict=True):
        history = torch.cat([before[slot], x[first:end]])
        if end > first:
            assert_convolved(out[first:end], history, weight, bias, activation)
        before[slot] = history[len(history) - held :]
    assert_same_bits(states, before)


def test_decoding_in_place_gives_a_prompts_bits(device):
    x, weight = torch.randn(40, 3, 520).to(device, BF16), torch.randn(520, 4).to(device, BF16)
    states, slots = torch.zeros(6, 3, 520).to(x), torch.arange(3, device=device)
    options = {"activation": "silu", "q_offsets": offsets_of([40] * 3).to(device)}
    at_once = neve.causal_conv_(x.transpose(0, 1).flatten(0, 1), weight, states, slots + 3, **options)
    for step in x:
        assert neve.causal_conv_(step, weight, states, slots, activation="silu", out=step) is step
    assert_same_bits([x.transpose(0, 1).flatten(0, 1), states[:3]], [at_once, states[3:]])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("margin", [8, 3])
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("has_wide_weights", [False, True])
def test_decoding_with_fresh_slots_padding_and_states_that_move(device, dtype, margin, channels_last, has_wide_weights):
    x, weight, bias = (torch.randn(shape).to(device, dtype) for shape in ((5, 1032), (1032, 4), (1032,)))
    before, weight = torch.randn(7, 3, 1032).to(x), weight.float() if has_wide_weights else weight
    before[1] = torch.nan
    pool = Embedded(before if channels_last else before.mT.flatten(1), margin=margin)
    states = pool.view if channels_last else pool.view.unflatten(1, (-1, 3)).mT
    read, written = (torch.tensor(slots, device=device) for slots in ([0, 1, 2, 3, -1], [0, 1, 6, -1, 5]))
    with poisoned_allocations():
        out = neve.causal_conv_(
            x, weight, states, written, bias=bias, activation="silu", fresh=read == 1, initial_slots=read
        )
    before[1] = 0
    for request, history in enumerate(torch.cat([before[:4], x[:4, None]], 1)):
        assert_convolved(out[request, None], history, weight, bias, "silu")
        if written[request] >= 0:
            before[written[request]] = history[1:]
    assert not out[4].any()
    assert_same_bits(states, before)
    pool.assert_guards_intact()


@pytest.mark.parametrize("margin", [8, 3])
def test_fresh_slots_and_padding(device, margin):
    x, weight = torch.randn(70, 40).to(device, BF16), torch.randn(40, 4).to(device, BF16)
    x[:2] = x[23:44] = x[66:] = torch.nan
    offsets = torch.tensor([2, 3, 23, 24, 44, 44, 66, 0, 0], device=device)
    slots, fresh = (
        torch.tensor([0, 1, -1, 4, 2, 3, 0, 0], device=device),
        torch.ones(8, dtype=torch.bool, device=device),
    )
    states, out = (Embedded(poisoned(shape, BF16, device), margin=margin) for shape in ((4, 3, 40), x.shape))
    neve.causal_conv_(x, weight, states.view, slots, q_offsets=offsets, fresh=fresh, out=out.view)
    for slot, first, end in ((0, 2, 3), (1, 3, 23), (3, 44, 66)):
        history = torch.cat([x.new_zeros(3, 40), x[first:end]])
        assert_convolved(out.view[first:end], history, weight)
        assert_same_bits(states.view[slot], history[-3:])
    assert not out.view[x[:, 0].isnan()].any() and states.view[2].isnan().all()
    states.assert_guards_intact(), out.assert_guards_intact()


def test_the_states_after_the_last_tokens_are_kept(device):
    x, weight = torch.randn(sum(LENGTHS), 40).to(device, FP16), torch.randn(40, 4, device=device)
    before, slots = torch.randn(50, 3, 40).to(x), torch.randperm(50, device=device).view(10, 5)
    states, offsets = before.clone(), offsets_of(LENGTHS)
    out = neve.causal_conv_(x, weight, states, slots, q_offsets=offsets.to(device), initial_slots=slots[:, 1])
    for own, length, first in zip(slots, LENGTHS, offsets, strict=False):
        history = torch.cat([before[own[1]], x[first : first + length]])
        for slot, token in zip(own, range(length)[-5:], strict=False):
            before[slot] = history[token + 1 : token + 4]
        if length:
            assert_convolved(out[first : first + length], history, weight)
    assert_same_bits(states, before)


def test_thousands_of_short_requests(device):
    lengths = torch.randint(6, (3000 if device != "cpu" else 50,))
    x, weight = torch.randint(-9, 10, (int(lengths.sum()), 8)).float(), torch.randint(-3, 4, (8, 4)).float()
    expected = torch.cat(
        [
            convolved(torch.cat([torch.zeros(3, 8), own]), weight, None, None, FP32)
            for own in x.split(lengths.tolist())
            if len(own)
        ]
    )
    states, slots = torch.zeros(len(lengths), 3, 8, device=device), torch.arange(len(lengths), device=device)
    out = neve.causal_conv_(x.to(device), weight.to(device), states, slots, q_offsets=offsets_of(lengths).to(device))
    assert torch.equal(out.cpu(), expected)


def test_what_does_not_fit_is_explained():
    x, slots = torch.zeros(2, 8, device="meta"), torch.zeros(2, dtype=torch.int32, device="meta")
    with pytest.raises(ValueError, match=r"states must have shape \[4, 3, 8\] \(at least 3 inputs"):
        neve.causal_conv_(x, x.new_zeros(8, 4), x.new_zeros(4, 8, 3).narrow(1, 0, 2), slots)
    with pytest.raises(ValueError, match="activation must be one of 'silu', not 'relu'"):
        neve.causal_conv_(x, x.new_zeros(8, 4), x.new_zeros(4, 3, 8), slots, activation="relu")
    with pytest.raises(neve.UnsupportedError, match="the width of weight is 5; on a GPU it must be at most 4"):
        neve.causal_conv_(x, x.new_zeros(8, 5), x.new_zeros(4, 4, 8), slots)
