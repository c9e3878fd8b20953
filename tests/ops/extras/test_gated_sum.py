"""A diffusion block's residual sum, against torch's `addcmul` in float64."""

import pytest
import torch

from neve.ops.extras.gated_sum import gated_sum
from tests.support.memory import Embedded, assert_same_bits
from tests.support.rows import FP32, WIDTHS, Draw, assert_matches, between_guards, every_dtype

pytestmark = pytest.mark.curated


@every_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_any_width(device, dtype, width):
    draw = Draw(device, dtype)
    x, residual, gate = draw(5, width), draw(5, width), draw(width)
    out = between_guards(lambda out: gated_sum(x, residual, gate, out=out), x.shape, x)
    assert_matches(out, torch.addcmul, residual, x, gate)
    assert_same_bits(gated_sum(x, residual), x + residual)


@every_dtype
@pytest.mark.parametrize("shape", [(2, 1), (2, 7), ()], ids=str)
def test_a_float32_gate_broadcasts_and_the_sum_replaces_x(device, dtype, shape):
    draw = Draw(device, dtype)
    x, residual, gate = draw(2, 7, 3072), draw(2, 7, 3072), Draw(device, FP32)(*shape, 3072)
    updated = Embedded(x)
    gated_sum(updated.view, residual, gate, out=updated.view)
    assert_matches(updated.view, torch.addcmul, residual, x, gate)
    updated.assert_guards_intact()
