"""Rotary embeddings, against products of complex numbers."""

import sys

import pytest
import torch
import torch.nn.functional as F

import neve
from tests.support.memory import Embedded, assert_same_bits, poisoned
from tests.support.rows import BF16, FP16, FP32, Draw, assert_matches, every_dtype, table, turned

pytestmark = pytest.mark.curated


@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("head_dim", "pairs"), [(128, 64), (64, 32), (128, 16), (80, 40), (72, 36), (80, 10), (7, 3), (2, 1), (1200, 600)]
)
def test_from_a_table(device, dtype, interleaved, head_dim, pairs):
    fused = Embedded(before := Draw(device, dtype)(11, 9, head_dim))
    q, k, v = fused.view.split([5, 2, 2], 1)
    (cos, sin), positions = table(99, pairs, device), torch.arange(11, device=device) * 9
    neve.rope_(q, k, cos, sin, positions=positions, interleaved=interleaved)
    assert_matches(fused.view[:, :7], turned(interleaved), before[:, :7], cos[positions], sin[positions])
    assert_same_bits([v, fused.view[..., 2 * pairs :]], [before[:, 7:], before[..., 2 * pairs :]])
    fused.assert_guards_intact()


@pytest.mark.parametrize("table_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("shape", [(3, 7), (1, 7), (7,)], ids=str)
@pytest.mark.parametrize("by_position", [False, True])
def test_a_batch_with_the_heads_first_and_no_k(device, shape, table_dtype, by_position):
    before = Draw(device)(3, 4, 7, 64).transpose(1, 2)
    q, (cos, sin) = before.clone(), table(50, 32, device, table_dtype)
    positions = torch.arange(torch.Size(shape).numel(), device=device).view(shape) * 2
    if by_position:
        neve.rope_(q, None, cos, sin, positions=positions)
    else:
        neve.rope_(q, None, cos[positions], sin[positions])
    assert_matches(q, turned(False), before, cos[positions], sin[positions])


def test_q_and_k_may_differ_in_width(device):
    draw, (cos, sin) = Draw(device), table(5, 32, device)
    before = draw(5, 3, 192), draw(5, 1, 64)
    q, k = (x.clone() for x in before)
    neve.rope_(q, k, cos, sin, interleaved=True)
    for x, original in zip((q, k), before, strict=True):
        assert_matches(x, turned(True), original, cos, sin)


@pytest.mark.parametrize(("position", "expected"), [(131071, [-0.8180, -0.5752]), (1048575, [0.7880, -0.6156])])
def test_far_positions(device, position, expected):
    q = torch.zeros(1, 1, 16, dtype=FP16, device=device)
    q[0, 0, 0] = 1
    neve.rope_(q, None, *table(position + 1, 8, device), positions=torch.tensor([position], device=device))
    assert q[0, 0, ::8].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("rows", [0, 10])
def test_a_position_outside_the_table_leaves_its_token(device, rows):
    before = Draw(device)(4, 2, 64)
    q = before.clone()
    neve.rope_(
        q, None, *table(rows, 32, device, first=1), positions=torch.tensor([-1, rows, 2**32 + 3, 2**62], device=device)
    )
    assert_same_bits(q, before)


def test_more_tokens_than_a_grids_y_axis_has(device):
    before, (cos, sin) = Draw(device)(70000, 1, 32), table(70000, 16, device)
    neve.rope_(q := before.clone(), None, cos, sin)
    assert_matches(q, turned(False), before, cos, sin)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(BF16, BF16), (BF16, torch.float8_e4m3fn), (FP16, torch.float8_e5m2)], ids=str
)
@pytest.mark.parametrize(
    ("head_dim", "v_dim", "pairs", "interleaved"),
    [(128, 128, 64, False), (192, 128, 32, True), (72, 256, 36, False), (80, 8, 9, True), (512, 512, 64, False)],
)
@pytest.mark.parametrize("normed", ["", "qk", "k"])
def test_a_layers_preparation(device, dtype, cache_dtype, head_dim, v_dim, pairs, interleaved, normed):
    draw, (cos, sin) = Draw(device, dtype), table(40, pairs, device)
    before, v = draw(7, 8, head_dim, spread=2), draw(7, 3, v_dim)
    fused = Embedded(before)
    q, k = fused.view.split([5, 3], 1)
    weights = {f"{name}_weight": draw(head_dim, dtype=FP32 if name == "q" else None) for name in normed}
    positions, slots = torch.arange(7, device=device) * 5, torch.tensor([3, 47, -1, 16, 48, 0, 20], device=device)
    scales = {} if cache_dtype == dtype else {"k_scale": torch.tensor([0.5, 0.003, 3], device=device), "v_scale": 0.7}
    caches, expected = ([poisoned((3, 16, 3, width), cache_dtype, device) for width in (head_dim, v_dim)] for _ in "ab")

    neve.rope_append_kv_(
        q, k, v, cos, sin, positions, *caches, slots, eps=0.01, interleaved=interleaved, **weights, **scales
    )
    for name, x, original in zip("qk", (q, k), before.split([5, 3], 1), strict=True):

        def formula(x, cos, sin, *weight):
            return turned(interleaved)(F.rms_norm(x, [head_dim], *weight, 0.01) if weight else x, cos, sin)

        own = [weights[f"{name}_weight"]] if name in normed else []
        assert_matches(x, formula, original, cos[positions], sin[positions], *own)
    fused.assert_guards_intact()
    neve.append_kv_(*expected, k, v, slots, **scales)
    assert_same_bits(caches, expected)


@pytest.mark.no_memcheck
@pytest.mark.parametrize(("model", "sections"), [("qwen2_5_vl", [16, 24, 24]), ("qwen3_vl", [24, 20, 20])])
def test_three_axes_as_in_qwens_vision_models(device, model, sections):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        f"{model}_text", hidden_size=128, head_dim=128, num_attention_heads=1, num_key_value_heads=1, vocab_size=8,
        num_hidden_layers=0, rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections},
        bos_token_id=None, eos_token_id=None,
    )  # fmt: skip
    rotary = transformers.AutoModel.from_config(config).rotary_emb
    modeling, pairs = sys.modules[type(rotary).__module__], torch.arange(64)
    before, positions = torch.randn(2, 3, 9, 128), torch.randint(50, (3, 2, 9))
    theirs = before, before, *rotary(before, positions)
    if hasattr(modeling, "apply_multimodal_rotary_pos_emb"):
        expected, _ = modeling.apply_multimodal_rotary_pos_emb(*theirs, sections)
    else:
        expected, _ = modeling.apply_rotary_pos_emb(*theirs)

    in_runs = torch.arange(3).repeat_interleave(torch.tensor(sections))
    axes = in_runs if model == "qwen2_5_vl" else (pairs % 3).where(pairs < 3 * sections[1], 0)
    q = before.to(device, copy=True).transpose(1, 2)
    neve.rope_(q, None, *table(50, 64, device), positions=positions.to(device), axes=axes.to(device))
    torch.testing.assert_close(q.cpu().transpose(1, 2), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("pairs", "interleaved"), [(32, False), (32, True), (11, False)])
def test_axes_and_an_offset_of_the_weights_in_a_layers_preparation(device, pairs, interleaved):
    draw, (cos, sin) = Draw(device), table(40, pairs, device)
    before, weight, caches = draw(6, 5, 256), draw(256), poisoned((2, 1, 8, 1, 256), BF16, device)
    axes, positions = torch.randint(3, [pairs], device=device), torch.randint(40, (3, 6), device=device)
    positions[1, 2], axes[4] = -1, 3
    q, k, v = (fused := before.clone()).split([3, 1, 1], 1)
    options = {"q_weight": weight, "k_weight": weight, "weight_offset": 1, "axes": axes, "interleaved": interleaved}
    neve.rope_append_kv_(q, k, v, cos, sin, positions, *caches, torch.arange(6, device=device), **options)

    # The table's row 0 has the angle 0.
    rows = F.pad(positions.clamp(min=0), (0, 0, 0, 1))[axes].T

    def formula(x, cos, sin, weight):
        return turned(interleaved)(F.rms_norm(x, [256], 1 + weight, 1e-6), cos, sin)

    assert_matches(fused[:, :4], formula, before[:, :4], cos.gather(0, rows), sin.gather(0, rows), weight)
    assert_same_bits(caches[:, 0, :6].unbind(), [k, v])


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"q": zeros(4, 128)}, ValueError, r"q must be \[tokens, heads, head dim\]"),
        ({"k": zeros(3, 1, 64)}, ValueError, r"k must have shape \[4, 1, 64\]"),
        ({"cos": zeros(4, 64), "sin": zeros(4, 64)}, ValueError, "from 1 to half the head dim of q, 64, not 64"),
        ({"cos": zeros(99, 32), "sin": zeros(99, 32)}, ValueError, r"cos must have the tokens of q, \[4\]"),
        ({"sin": zeros(4, 32, dtype=FP32)}, TypeError, "sin must be bfloat16"),
        ({"positions": zeros(5, dtype=torch.int32)}, ValueError, "positions must have the tokens of q"),
        ({"axes": zeros(32, dtype=torch.int32)}, ValueError, "axes needs positions"),
        (
            {"axes": zeros(32, dtype=torch.int32), "positions": zeros(4, dtype=torch.int32)},
            ValueError,
            r"positions must have the tokens of q, \[4\] after its axes",
        ),
    ],
)
def test_what_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        neve.rope_(**{"q": zeros(4, 2, 64), "k": None, "cos": zeros(4, 32), "sin": zeros(4, 32), **options})
