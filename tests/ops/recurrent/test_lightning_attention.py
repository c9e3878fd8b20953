import pytest
import torch

import neve
from tests.support.accuracy import assert_within_bound
from tests.support.memory import Embedded, assert_same_bits, poisoned

pytestmark = pytest.mark.curated


def decayed_attention(q, k, v, slope, dtype):
    """The whole sequence at once, in the quadratic form. Tensors are [steps, requests, heads, width]."""
    steps = torch.arange(len(q), device=q.device)
    decay = (-slope.to(dtype)[:, None, None] * (steps[:, None] - steps).clamp(min=0)).exp().tril()
    weights = torch.einsum("ibhd,jbhd->bhij", q.to(dtype), k.to(dtype)) * decay
    return torch.einsum("bhij,jbhe->ibhe", weights, v.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "v_width"), [(32, 32), (64, 96), (96, 64), (128, 128), (1, 1), (77, 35), (8, 300)])
def test_steps_add_up_to_decayed_attention(device, width, v_width, dtype):
    q, k, v = (torch.randn(6, 3, 4, size).to(device, dtype) for size in (width, width, v_width))
    slope = torch.tensor([0, 0.05, 0.5, 3], device=device)
    state = Embedded(torch.zeros(3, 4, width, v_width, device=device))
    out = Embedded(poisoned(v.shape, dtype, device))
    for step in range(6):
        neve.lightning_attention_(q[step], k[step], v[step], state.view, slope, out=out.view[step])
    assert_within_bound(out.view, *(decayed_attention(q, k, v, slope, each) for each in (torch.float64, dtype)))
    state.assert_guards_intact(), out.assert_guards_intact()


def test_small_integers_are_exact_at_any_alignment(device):
    q, k, v = torch.randint(-3, 4, (3, 2, 5, 64)).float().to(device)
    before = torch.randint(-9, 10, (2, 5, 64, 64)).float().to(device)
    after = before + torch.einsum("bhd,bhe->bhde", k, v)
    for margin in (8, 3):
        state = Embedded(before, margin=margin)
        out = neve.lightning_attention_(q, k, v, state.view, torch.zeros(5, device=device))
        assert torch.equal(state.view, after)
        assert_same_bits(out, (q[..., None] * after).sum(-2))
