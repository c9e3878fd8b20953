import functools

import pytest
import torch
import torch.nn.functional as F

import neve
from tests.support.memory import assert_same_bits
from tests.support.rows import FUSED_FORMATS, Draw, assert_matches, assert_quantizes, between_guards, every_dtype

pytestmark = pytest.mark.curated


def in_groups(x, z, weight, *, size, gate=F.silu, gate_first=False):
    z = gate(z).view(x.shape)
    groups = (x * z if gate_first else x).unflatten(-1, (-1, size))
    weighted = (F.rms_norm(groups, [size], eps=1e-6) * weight.view(-1, size)).flatten(-2)
    return weighted if gate_first else weighted * z


@every_dtype
@pytest.mark.parametrize("width", [1, 77, 128, 4096, 20001])
@pytest.mark.parametrize(("kind", "gate_first"), [("silu", False), ("sigmoid", False), ("silu", True)])
def test_whole_rows(device, dtype, width, kind, gate_first):
    draw = Draw(device, dtype)
    x, z, weight = draw(2, 3, width), draw(2, 3, width, spread=3), draw(width)
    out = between_guards(
        lambda out: neve.gated_rms_norm(x, z, weight, kind=kind, gate_first=gate_first, out=out), x.shape, x
    )
    formula = functools.partial(in_groups, size=width, gate=getattr(F, kind), gate_first=gate_first)
    assert_matches(out, formula, x, z, weight)


@pytest.mark.parametrize(
    ("size", "weight_width", "gate_first"), [(128, 128, False), (1024, 3072, True), (12, 3072, False)]
)
def test_groups(device, size, weight_width, gate_first):
    draw = Draw(device)
    x, z, weight = draw(5, 3072), draw(5, 4000)[:, 8:3080], draw(weight_width)
    out = neve.gated_rms_norm(x, z, weight, group_size=size, gate_first=gate_first)
    assert_matches(out, functools.partial(in_groups, size=size, gate_first=gate_first), x, z, weight)
    assert_same_bits(neve.gated_rms_norm(x, z, weight, group_size=size, gate_first=gate_first, out=x), out)


def test_the_gate_of_an_attention_lies_between_its_queries(device):
    draw = Draw(device)
    x, z = draw(7, 4 * 256), draw(7, 4, 512)[..., 256:]
    out = neve.gated_rms_norm(x, z, kind="sigmoid", group_size=256, normalize=False)
    assert_matches(out, lambda x, z: x * z.sigmoid().flatten(1), x, z)


def test_a_weight_with_an_offset(device):
    draw = Draw(device)
    x, z, weight = draw(7, 256), draw(7, 256), draw(256, dtype=torch.float32, spread=0.1)
    out = neve.gated_rms_norm(x, z, weight, weight_offset=1)
    assert_matches(out, functools.partial(in_groups, size=256), x, z, weight + 1)


@pytest.mark.parametrize("options", FUSED_FORMATS, ids=str)
@pytest.mark.parametrize("size", [128, 1024])
def test_quantised_results(device, options, size):
    draw = Draw(device)
    x, z, weight = draw(9, 1024), draw(9, 1024), draw(size)
    exact = in_groups(x.double(), z.double(), weight.double(), size=size)
    spans_groups = size < 1024 and options.get("quant_block") == (1, -1)
    assert_quantizes(
        functools.partial(neve.gated_rms_norm, x, z, weight, group_size=size), exact, **options, is_rounded=spans_groups
    )


def test_groups_that_do_not_fit_are_explained():
    x = torch.zeros(2, 96)
    with pytest.raises(ValueError, match="group_size must divide the width of x, 96, but it is 64"):
        neve.gated_rms_norm(x, x, group_size=64)
    with pytest.raises(ValueError, match=r"weight must have shape \[96\] \(the width of x, or group_size\)"):
        neve.gated_rms_norm(x, x, torch.ones(48), group_size=32)
    with pytest.raises(ValueError, match=r"z must have shape \[2, 3, 32\]"):
        neve.gated_rms_norm(x, x.view(2, 2, 48), group_size=32)
