"""The activations, against torch's own in float64."""

import pytest
import torch
import torch.nn.functional as F

import neve
from neve.ops.extras.gate_heads import gate_heads
from tests.support.rows import FP32, FUSED_FORMATS, Draw, assert_matches, assert_quantizes, between_guards, every_dtype

pytestmark = pytest.mark.curated

APPROXIMATED = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_sigmoid": lambda x: F.silu(1.702 * x) / 1.702,
}
FUNCTIONS = APPROXIMATED | {"relu2": lambda x: F.relu(x).square()}


def gated(kind):
    return lambda x: FUNCTIONS[kind](x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


@every_dtype
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_each_kind(device, dtype, kind):
    x = Draw(device, dtype)(2, 9, 1024, spread=3)
    assert_matches(neve.activation(x, kind), FUNCTIONS[kind], x)
    assert_matches(neve.activation(x, kind, gated=True), gated(kind), x)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", APPROXIMATED)
def test_the_kernels_approximations_are_within_a_unit_for_every_float16(gpu, kind):
    x = torch.arange(2**16, dtype=torch.int32).short().view(torch.float16)
    x = x[x.isfinite()].to(gpu)
    exact = FUNCTIONS[kind](x.double())
    torch.testing.assert_close(neve.activation(x, kind).double(), exact, rtol=2**-10, atol=2**-21)


@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [1, 4, 12, 1001, 2880, 3420, 14336, 53248])
def test_any_width_and_extreme_gates(device, dtype, width, interleaved):
    gate, up = Draw(device, dtype)(2, 4, width)
    gate[2, 0], gate[3, 0] = -10000, 10000
    x = torch.stack([gate, up], -1 if interleaved else -2).flatten(-2)
    out = between_guards(
        lambda out: neve.activation(x, "silu", gated=True, interleaved=interleaved, out=out), up.shape, x
    )
    for rows in (slice(0, 3), slice(3, 4)):
        assert_matches(out[rows], lambda gate, up: F.silu(gate) * up, gate[rows], up[rows])


@every_dtype
def test_gpt_oss_and_a_limit(device, dtype):
    x = Draw(device, dtype)(5, 5760, spread=6)

    def formula(x):
        gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)

    assert_matches(neve.activation(x, "gpt_oss", gated=True, interleaved=True, limit=7), formula, x)
    out = neve.activation(x, "silu", gated=True, limit=2.5)
    assert_matches(out, lambda gate, up: F.silu(gate.clamp(max=2.5)) * up.clamp(-2.5, 2.5), *x.chunk(2, -1))


def test_a_limit_does_not_hide_nan(device):
    x = torch.ones(2, 16, dtype=torch.bfloat16, device=device)
    x[0, 0] = x[1, 8] = torch.nan
    assert neve.activation(x, "gpt_oss", gated=True, limit=7)[:, 0].isnan().all()


def test_more_rows_than_a_grids_y_axis_has(device):
    x = Draw(device)(70000, 128)
    assert_matches(neve.activation(x, "gelu", gated=True), gated("gelu"), x)


@pytest.mark.parametrize("options", FUSED_FORMATS, ids=str)
@pytest.mark.parametrize("width", [768, 1001, 14336, 28672])
def test_a_quantised_result(device, width, options):
    x = Draw(device)(9, 2 * width)
    assert_quantizes(lambda **o: neve.activation(x, "silu", gated=True, **o), gated("silu")(x.double()), **options)


@every_dtype
def test_plain_gelu_in_fp8(device, dtype):
    x = Draw(device, dtype)(2, 5, 1024)
    exact = FUNCTIONS["gelu_sigmoid"](x.double())
    assert_quantizes(lambda **o: neve.activation(x, "gelu_sigmoid", **o), exact, quant="fp8", quant_block=(1, 128))


@pytest.mark.parametrize(("head_dim", "logit_dtype"), [(128, None), (64, FP32), (5, None)], ids=str)
def test_a_gate_for_each_head(device, head_dim, logit_dtype):
    draw = Draw(device)
    x, logits = draw(2, 3, 6 * head_dim), draw(2, 3, 6, dtype=logit_dtype)

    def formula(x, logits):
        return x * (2 * logits.sigmoid()).repeat_interleave(head_dim, -1)

    assert_matches(gate_heads(x, logits), formula, x, logits)
    exact = formula(x.double(), logits.double())
    assert_quantizes(lambda quant_scale, **o: gate_heads(x, logits, **o), exact, quant="fp8", quant_block=(1, 128))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "swish"}, "kind must be one of 'silu'"),
        ({"gated": True}, "width of x must be even, not 7"),
        ({"kind": "gpt_oss"}, "need gated=True"),
        ({"interleaved": True}, "need gated=True"),
        ({"limit": 7}, "need gated=True"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        neve.activation(torch.zeros(3, 7), **{"kind": "silu", **options})
