"""The choice of a variant and a tiling, which needs no GPU."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from neve.runtime.card import Card
from neve.runtime.launch import Launch

import neve
from neve.ops.gemm import forms, grouped_plan, launch, plan
from neve.ops.gemm.kernels import LINEAR
from tests.support.products import FP32, PAIRS, on
from tests.support.routing import OpRecorder

H100 = Card(132, True, True)
VARIANTS = [plan.Variant(**variant) for variant in LINEAR.variants]
FP8, INT4 = plan.Variant("float8_e4m3fn", "float8_e4m3fn", 0), plan.Variant("bfloat16", "int4", 128)

cards = st.builds(Card, st.integers(1, 200), st.booleans(), st.booleans())
sizes = st.one_of(st.integers(1, 300), st.integers(1, 200_000))
shapes = st.builds(plan.Shape, st.sampled_from([1, 1, 3, 300]), sizes, sizes, sizes.map(lambda size: 32 * size))


def test_the_tested_pairs_reach_every_variant(monkeypatch):
    reached = []
    monkeypatch.setattr(forms, "find_card", lambda device: H100)
    monkeypatch.setattr(forms, "find_launch", lambda *_, **variant: reached.append(variant) or Launch(print, 1))
    for x, w in PAIRS:
        with OpRecorder() as recorded:
            neve.linear(*on("meta", (x.exact(2, 512)[0], w.exact(8, 512)[0])), out_dtype=FP32)
        launch.find_product(*recorded.args)
    assert {plan.Variant(**variant) for variant in reached} == set(VARIANTS)


@settings(deadline=None, database=None)
@given(shapes, st.sampled_from(VARIANTS), cards, st.booleans(), st.booleans())
def test_any_shape_gets_a_tiling_that_the_kernel_can_run(shape, variant, card, upright, batch_invariant):
    index, features, splits, *shares = tiling = plan.choose_tiling(shape, variant, card, upright, batch_invariant)
    tile = plan.tiles(variant, card.hopper)[index]
    assert 0 < features <= tile.features and features % 8 == 0
    assert splits in (1, 2, 4, 8) and tiling.team <= 8 and 256 * (splits - 1) < shape.depth
    assert (card.hopper or not any(shares)) and (tile.upright or not tiling.shares_rows)
    assert splits <= 2 or tile.tokens <= 128
    assert not tile.upright or (upright and splits == 1 and features == tile.features)


@settings(deadline=None, database=None)
@given(shapes, sizes, st.sampled_from(VARIANTS), cards)
def test_batch_invariant_splits_depend_on_the_weight_alone(shape, tokens, variant, card):
    other = shape._replace(matrices=1, tokens=tokens)
    assert len({plan.choose_tiling(own, variant, card, True, True).splits for own in (shape, other)}) == 1


@pytest.mark.parametrize("variant", [FP8, INT4], ids=str)
@pytest.mark.parametrize(("features", "depth"), [(1024, 4096), (3584, 14336), (6144, 4096), (28672, 4096)])
def test_one_token_keeps_most_of_the_card_busy(variant, features, depth):
    tiling = plan.choose_tiling(plan.Shape(1, 1, features, depth), variant, H100, True, False)
    assert features / tiling.features * tiling.splits > 0.75 * H100.sm_count


@pytest.mark.parametrize("variant", [FP8, FP8._replace(scale_span=128), INT4], ids=str)
@pytest.mark.parametrize("shape", [(160, 6144, 4096), (384, 5120, 2048), (512, 6144, 4096), (640, 7168, 2048)], ids=str)
def test_a_few_hundred_tokens_fill_their_last_wave(variant, shape):
    tokens, features, _ = shape
    tiling = plan.choose_tiling(plan.Shape(1, *shape), variant, H100, True, False)
    tile = plan.tiles(variant, True)[tiling.tile]
    blocks = math.ceil(tokens / tile.tokens) * math.ceil(features / tiling.features) * tiling.splits
    assert blocks / math.ceil(blocks / H100.sm_count) > 0.7 * H100.sm_count


@settings(deadline=None, database=None)
@given(sizes, st.integers(0, 5000), sizes, sizes, st.booleans(), st.sampled_from(VARIANTS), cards)
def test_any_grouped_shape_gets_a_tiling_that_the_kernel_can_run(rows, segments, features, depth, gated, variant, card):
    index, part_rows, paired, blocks = grouped_plan.choose_tiling(rows, segments, features, depth, gated, variant, card)
    assert 0 < part_rows <= grouped_plan.tiles(variant, card.hopper)[index].features // 2 and part_rows % 8 == 0
    assert blocks > 0 and blocks % (1 + paired) == 0 and (card.hopper or not paired)
