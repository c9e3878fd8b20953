import math

import pytest
import torch

import neve
from tests.support.accuracy import assert_lse_close, assert_within_bound
from tests.support.batches import Batch, attend
from tests.support.memory import assert_same_bits, poisoned_allocations


def plain_merge(out_a, lse_a, out_b, lse_b, dtype):
    share = torch.sigmoid(lse_a.double() - lse_b.double())[..., None]
    return out_a.to(dtype) * share.to(dtype) + out_b.to(dtype) * (1 - share).to(dtype)


@pytest.mark.curated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(37, 8, 128), (3, 5, 7, 72), (300, 8), (512,)], ids=str)
def test_agrees_with_float64(device, dtype, shape):
    out_a, out_b = torch.randn(2, *shape, device=device).to(dtype)
    lse_a, lse_b = 1000 + 3 * torch.randn(2, *shape[:-1], device=device)
    states = out_a, lse_a, out_b, lse_b
    with poisoned_allocations():
        out, lse = neve.merge_attention(*states)
    assert_within_bound(out, plain_merge(*states, torch.float64), plain_merge(*states, dtype))
    assert_lse_close(lse, torch.logaddexp(lse_a.double(), lse_b.double()))


def test_a_side_without_keys_adds_nothing(device):
    def state(value, lse):
        return torch.full((2, 3, 8), value, device=device).bfloat16(), torch.full((2, 3), lse, device=device)

    empty, spoiled, full = state(0.0, -math.inf), state(math.nan, -math.inf), state(0.7, 3.0)
    for a, b, expected in [
        (empty, empty, empty),
        (spoiled, spoiled, empty),
        (empty, full, full),
        (spoiled, full, full),
        (full, spoiled, full),
    ]:
        assert_same_bits(neve.merge_attention(*a, *b), expected)


def test_two_halves_of_the_keys_give_the_whole(device):
    whole = Batch.random(device, [300, 41], [1, 6])
    halves = [Batch(whole.q, [k[half::2] for k in whole.k], [v[half::2] for v in whole.v]) for half in (0, 1)]
    sinks = torch.linspace(0, 7, 8, device=device)
    merged = neve.merge_attention(
        *attend(halves[0].paged(), causal=False, sinks=sinks), *attend(halves[1].paged(), causal=False)
    )
    whole.assert_matches(*merged, causal=False, sinks=sinks)
