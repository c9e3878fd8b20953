"""The choice of a variant and a tiling, which needs no GPU. The tiles come from the compiled kernels."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import neve
from neve.build.arch import parse_target
from neve.ops.gemm import forms
from neve.ops.gemm.dense import tiling
from neve.ops.gemm.forms import Variant
from neve.ops.gemm.grouped import tiling as grouped_tiling
from neve.ops.gemm.kernels import LINEAR
from neve.ops.gemm.tiles import Tile
from neve.runtime.gpu import gpu_for
from tests.support.dry_run import dry_run
from tests.support.gpus import A100, H100
from tests.support.products import FP32, PAIRS

nvcc = pytest.mark.nvcc
FP8 = Variant("float8_e4m3fn", "float8_e4m3fn", 128)
INT4, BF16 = Variant("bfloat16", "int4", 128), Variant("bfloat16", "bfloat16", 0)

gpus = st.builds(lambda gpu, count: gpu._replace(sm_count=count), st.sampled_from([H100, A100]), st.integers(1, 200))
sizes = st.one_of(st.integers(1, 300), st.integers(1, 200_000))
shapes = st.builds(tiling.Shape, st.sampled_from([1, 1, 3, 300]), sizes, sizes, sizes.map(lambda size: 32 * size))


@pytest.fixture(autouse=True, scope="module")
def as_the_compile_tests_build():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("NVCC_APPEND_FLAGS", raising=False)
        yield


def test_the_tested_pairs_reach_every_variant(patch_steps):
    patch_steps(tiling, "choose_tiling", lambda *_: tiling.Tiling(Tile(64, 16, True, 1, 2, 128, 1), 64, 1))
    with dry_run(H100) as launches:
        for x, w in PAIRS:
            neve.linear(x.exact(2, 512)[0], w.exact(8, 512)[0], out_dtype=FP32, batch_invariant=True)
    reached = {Variant(**launched.variant) for launched in launches if launched.kernel is LINEAR}
    assert reached == {Variant(**variant) for variant in LINEAR.variants}


@pytest.mark.parametrize(("served", "kernel"), [((8, 9), "linear"), ((8, 0), "dequantize")])
def test_a_module_without_fp8_products_leaves_large_ones_to_cublas(patch_steps, served, kernel):
    """On 8.9, a bundle may have only the module for 8.0."""
    patch_steps(tiling, "choose_tiling", lambda *_: tiling.Tiling(Tile(64, 16, True, 1, 2, 128, 1), 64, 1))
    patch_steps(forms, "served_capability", lambda *_, **variant: served)
    x = neve.quantize(torch.randn(512, 256), "fp8")
    with dry_run(gpu_for(parse_target("sm_89"), 128)) as launches:
        neve.linear(x, x, out_dtype=torch.bfloat16)
    assert {launched.kernel.name for launched in launches} == {kernel}


@nvcc
@settings(deadline=None, database=None)
@given(shapes, st.sampled_from([FP8, BF16]), gpus, st.booleans(), st.booleans())
def test_any_shape_gets_a_tiling_that_the_kernel_can_run(shape, variant, gpu, may_skip_swap, batch_invariant):
    tile, features, splits, *shares, pieces = chosen = tiling.choose_tiling(
        shape, variant, gpu, may_skip_swap, batch_invariant
    )
    assert 0 < features <= tile.features and features % 8 == 0
    assert splits in (1, 2, 4, 8) and splits <= tile.most_splits and 256 * (splits - 1) < shape.depth
    assert pieces == 1 or (tile.swap_ab and splits == 1 and not batch_invariant)
    assert chosen.cluster <= 8 and (gpu.tier.clusters or not any(shares))
    assert not chosen.shares_rows if tile.swap_ab else (may_skip_swap and features == tile.features)


@nvcc
@settings(deadline=None, database=None)
@given(shapes, sizes, st.sampled_from([FP8, BF16]), gpus)
def test_batch_invariant_splits_depend_on_the_weight_alone(shape, tokens, variant, gpu):
    other = shape._replace(matrices=1, tokens=tokens)
    assert len({tiling.choose_tiling(each, variant, gpu, True, True).splits for each in (shape, other)}) == 1


@nvcc
@pytest.mark.parametrize("variant", [FP8, INT4], ids=str)
@pytest.mark.parametrize(("features", "depth"), [(1024, 4096), (3584, 14336), (6144, 4096), (28672, 4096)])
def test_one_token_keeps_most_of_the_card_busy(variant, features, depth):
    chosen = tiling.choose_tiling(tiling.Shape(1, 1, features, depth), variant, H100, True, False)
    assert features / chosen.features * chosen.splits * chosen.pieces > 0.75 * H100.sm_count


@nvcc
@pytest.mark.parametrize("variant", [FP8, INT4], ids=str)
@pytest.mark.parametrize("shape", [(160, 6144, 4096), (384, 5120, 2048), (512, 6144, 4096), (640, 7168, 2048)], ids=str)
def test_a_few_hundred_tokens_fill_their_last_wave(variant, shape):
    tokens, features, _ = shape
    chosen = tiling.choose_tiling(tiling.Shape(1, *shape), variant, H100, True, False)
    blocks = math.ceil(tokens / chosen.tile.tokens) * math.ceil(features / chosen.features) * chosen.splits
    assert blocks / math.ceil(blocks / H100.sm_count) > 0.7 * H100.sm_count


@nvcc
@settings(deadline=None, database=None)
@given(
    st.builds(grouped_tiling.Shape, sizes, st.integers(0, 5000), sizes, sizes),
    st.builds(grouped_tiling.Needs, *[st.booleans()] * 4),
    st.sampled_from([INT4, BF16]),
    gpus,
)
def test_any_grouped_shape_gets_a_tiling_that_the_kernel_can_run(shape, needs, variant, gpu):
    tile, half_rows, paired, blocks = grouped_tiling.choose_tiling(shape, needs, variant, gpu)
    assert 0 < half_rows <= tile.features // 2 and half_rows % 8 == 0
    assert blocks > 0 and blocks % (1 + paired) == 0 and (gpu.tier.clusters or not paired)
    assert (tile.swap_ab or needs.may_skip_swap) and not (needs.accumulates and tile.tokens == 8)
