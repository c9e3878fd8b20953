"""The values of products."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

import neve
from neve.ops.gemm.dense import tiling
from neve.runtime.operator import forget_signatures
from tests.support.graphs import assert_same_bits_side_by_side, capture
from tests.support.memory import Embedded, assert_same_bits
from tests.support.products import (
    BF16,
    BLOCK,
    CONVERTED_PAIRS,
    FP8_BLOCKS,
    FP16,
    FP32,
    GROUP,
    INT4,
    PAIRS,
    ROW,
    W4A8,
    Side,
    assert_accurate,
    assert_exact,
    force_w4a8,
    multiply,
    on,
    own_dtype,
)

every_pair = pytest.mark.parametrize(("x", "w"), PAIRS + CONVERTED_PAIRS, ids=str)
FP8, INT8, PLAIN = (Side("fp8", ROW),) * 2, (Side("int8", ROW),) * 2, (Side(BF16),) * 2
MAIN_PAIRS = [PLAIN, FP8, FP8_BLOCKS, INT8, (Side(BF16), INT4), CONVERTED_PAIRS[0], W4A8[0]]
main_pairs = pytest.mark.parametrize(("x", "w"), MAIN_PAIRS, ids=str)
gpu_only, no_memcheck = pytest.mark.gpu, pytest.mark.no_memcheck


def test_the_reference_is_torchs_linear():
    x, w, bias = (torch.randn(shape, dtype=torch.float64) for shape in ((2, 5, 37), (11, 37), (11,)))
    torch.testing.assert_close(neve.linear(x, w, bias=bias), F.linear(x, w, bias))


@pytest.mark.curated
@every_pair
def test_small_integers_give_the_exact_product(device, x, w):
    """Each size is ragged for its tile, and K ends within a block."""
    shapes = [(1, 8, 32), (3, 200, 288), (65, 576, 1056), (129, 201, 288)]
    for (m, n, k), dtype in zip(shapes, itertools.cycle([own_dtype(x, w), FP32])):
        assert_exact(device, x.exact(m, k), w.exact(n, k), dtype, torch.randint(-4, 5, [n]).to(dtype))


@pytest.mark.parametrize(("x", "w"), MAIN_PAIRS[:4], ids=str)
def test_the_least_multiple_of_k_is_exact(device, x, w):
    for m, n, k in itertools.product([1, 3, 65, 129], [8, 200, 576], [16, 272, *[1000] * (x == PLAIN[0])]):
        assert_exact(device, x.exact(m, k), w.exact(n, k))


def test_16_bit_products_take_any_k(device):
    assert_exact(device, Side(BF16).exact(3, 1001), Side(BF16).exact(9, 1001))


@every_pair
def test_real_values_are_within_the_bound(device, x, w):
    def draw(rows):
        return torch.randn(rows, 2080) * torch.randn(rows, 1).exp() * torch.randn(2080).exp() / 8

    weight = w.of(draw(392) / 4)
    for tokens, dtype in ((5, own_dtype(x, w)), (40, FP32), (300, FP16)):
        assert_accurate(device, x.of(draw(tokens)), weight, dtype, torch.randn(392))


@gpu_only
@pytest.mark.parametrize(("x", "w"), PAIRS, ids=str)
def test_every_tiling_is_exact(gpu, patch_steps, x, w):
    tilings = []

    def each_in_turn(shape, variant, card, may_skip_swap, batch_invariant):
        if not tilings:
            every = tiling.candidates(shape._replace(tokens=4096), variant, card, may_skip_swap)
            # Both with tiles that are full, and with some that are not.
            tilings.extend(
                each._replace(features=each.tile.features - 24 * (each.splits in (2, 8) or each.pieces == 4))
                for each in every
            )
        return tilings.pop()

    force_w4a8(patch_steps)
    patch_steps(tiling, "choose_tiling", each_in_turn)
    # Blocks then take several tiles in turn, and the last round leaves some idle.
    patch_steps(tiling, "most_blocks", lambda *_: 14)
    (left, left_values), (right, right_values) = x.exact(268, 2336), w.exact(600, 2336)
    bias = torch.randint(-4, 5, [600]).float()
    expected = (left_values @ right_values.T + bias).to(own_dtype(x, w))
    left, right, bias = on(gpu, (left, right, bias))
    while True:
        forget_signatures()
        forced = tilings[-1:]
        result = multiply(gpu, left, right, expected.dtype, bias, batch_invariant=True)
        assert torch.equal(result.cpu(), expected), forced
        if not tilings:
            break


@gpu_only
@no_memcheck
@main_pairs
@pytest.mark.parametrize(
    "shape", [(16, 14336, 4096), (128, 1024, 53248), (2100, 5000, 4224), (70000, 72, 128)], ids=str
)
def test_large_products(x, w, shape):
    m, n, k = shape
    left, right = (torch.randn(rows, k, device="cuda") for rows in (m, n))
    assert_accurate("cuda", x.of(left), w.of(right / 64), BF16, torch.randn(n, device="cuda").bfloat16())


@gpu_only
@pytest.mark.parametrize(("x", "w"), [FP8, FP8_BLOCKS, (Side("fp8"), Side("fp8"))], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_blocks_that_take_many_tiles_in_turn(gpu, x, w, dtype):
    assert_exact(gpu, x.exact(2500, 160), w.exact(2440, 160), dtype)


@pytest.mark.parametrize(("x", "w"), [PAIRS[0], (Side(BF16), INT4), (Side(FP16), Side("nvfp4")), FP8_BLOCKS], ids=str)
def test_many_tokens_by_way_of_cublas(device, x, w):
    dtype = own_dtype(x, w)
    assert_exact(device, x.exact(2, 2048, 96), w.exact(72, 96), dtype, torch.randint(-4, 5, [72]).to(dtype))
    assert_exact(device, x.exact(2, 4096, 96), w.exact(2, 72, 96), dtype, torch.randint(-4, 5, [2, 72]).to(dtype))


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("block", [None, GROUP])
def test_a_long_sum_of_ones_is_exact(device, tokens, block):
    x, w = (neve.quantize(torch.ones(rows, 32768), "fp8", block=block, scale=1.0) for rows in (tokens, 16))
    assert (multiply(device, x, w, BF16) == 32768).all() and (multiply(device, x, w, FP32) == 32768).all()


@pytest.mark.parametrize("tokens", [4, 200])
def test_a_long_sum_of_positive_values_is_accurate(device, tokens):
    """The tensor cores truncate, and here their errors all have one sign."""
    assert_accurate(device, FP8[0].of(torch.rand(tokens, 16384)), FP8[1].of(torch.rand(64, 16384)))


def test_int8_sums_do_not_overflow(device):
    x = neve.Quantized(torch.full((2, 2**18), -128, dtype=torch.int8), torch.ones(()), format="int8")
    assert (multiply(device, x, x, FP32, batch_invariant=True) == 2.0**32).all()


@main_pairs
@pytest.mark.parametrize("tokens", [3, 150])
def test_batches(device, x, w, tokens):
    for bias in (torch.randint(-4, 5, shape).bfloat16() for shape in ([136], [3, 136])):
        assert_exact(device, x.exact(3, tokens, 544), w.exact(3, 136, 544), BF16, bias)


@pytest.mark.parametrize(("x", "w"), [*MAIN_PAIRS, (Side("fp8", BLOCK), Side("fp8", BLOCK)), PAIRS[2]], ids=str)
def test_leading_dimensions(device, x, w):
    weight = w.exact(40, 288)
    for shape in ((2, 3, 288), (2, 2, 130, 288)):
        assert_exact(device, x.exact(*shape), weight)


@pytest.mark.parametrize(("x", "w"), MAIN_PAIRS[:5], ids=str)
def test_a_vector_is_one_row(device, x, w):
    values, weight = torch.randn(512, device=device), on(device, w.exact(100, 512)[0])
    assert_same_bits(neve.linear(x.of(values)[0], weight), neve.linear(x.of(values[None])[0], weight)[0])


@main_pairs
@pytest.mark.parametrize("margin", [1, 32])
def test_views_at_any_address(device, x, w, margin):
    def embedded(operand, values):
        return torch.utils._pytree.tree_map(
            lambda tensor: Embedded(tensor.to(device), margin=margin).view, operand
        ), values

    for tokens in (5, 200):
        assert_exact(device, embedded(*x.exact(tokens, 288)), embedded(*w.exact(136, 288)), margin=margin)


def test_broadcast_rows(device):
    (x, x_values), w = Side(BF16).exact(1, 256), Side(BF16).exact(24, 256)
    assert_exact(device, (x.to(device).expand(9, 256), x_values.expand(9, 256)), w)


@pytest.mark.parametrize(("x", "w"), MAIN_PAIRS[:5], ids=str)
def test_a_nan_stays_in_its_row(device, x, w):
    (left, values), right = x.exact(70, 288), w.exact(72, 288)
    getattr(left, "scale", left)[33, 0] = torch.nan
    result, others = multiply(device, left, right[0], BF16).cpu(), torch.arange(70) != 33
    assert result[33].isnan().all() and torch.equal(result[others], (values @ right[1].T).bfloat16()[others])


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "nvfp4", "mxfp4"])
def test_zero_tiny_and_huge_rows(device, format):
    x = torch.zeros(4, 256)
    x[1], x[2, 128:], x[3] = 1e-38, 1, 1
    x[3, 0] = 3e38
    w = torch.zeros(8, 256)
    w[:, 0], w[:, 255] = 2.0**-10, 2.0**-10
    block = None if format.endswith("fp4") else GROUP
    left, right = (neve.quantize(side.bfloat16(), format, block=block) for side in (x, w))
    result = multiply(device, left, right, BF16).cpu().float()
    assert result.isfinite().all() and (result[0] == 0).all()
    torch.testing.assert_close(result[3], torch.full([8], 3e38 / 1024), rtol=0.3, atol=0)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_padding_of_swizzled_scales_is_written_before_it_is_read(device, format):
    def quantized(values, filling):
        out = neve.quantize(values, format, scale_layout="swizzled")
        out.scale.view(torch.uint8).fill_(filling)
        return neve.quantize(values, format, out=out)

    for rows, depth in ((3, 48), (129, 80)):
        values = F.pad(torch.randn(rows, depth, device=device), (0, 16))
        results = [neve.linear(side := quantized(values, filling), side) for filling in (0, 0x7F, 0xFF)]
        assert results[0].isfinite().all()
        assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.parametrize(("x", "w"), [*MAIN_PAIRS, (Side(BF16), Side("fp8", BLOCK))], ids=str)
@pytest.mark.parametrize("features", [256, 4096])
def test_a_batch_invariant_row_has_the_same_bits_in_any_batch(device, x, w, features):
    counts = (1, 17, 33, 100, 300, 2100) if device != "cpu" else (1, 17, 130)
    values, bias = torch.randn(counts[-1], 2304, device=device), torch.randn(features, device=device).bfloat16()
    values[0, 0] = 100  # So that NVFP4's global scale is the same too.
    weight = w.of(torch.randn(features, 2304, device=device))[0]
    results = [neve.linear(x.of(values[:count])[0], weight, bias=bias, batch_invariant=True) for count in counts]
    assert_same_bits(results[:-1], [results[-1][:count] for count in counts[:-1]])


@every_pair
def test_no_tokens_and_no_features(device, x, w):
    for m, n in ((0, 8), (8, 0)):
        left, right = (side.of(torch.randn(rows, 128, device=device))[0] for side, rows in ((x, m), (w, n)))
        result = neve.linear(left, right)
        assert (result.shape, result.dtype) == ((m, n), own_dtype(x, w))


@gpu_only
@no_memcheck
@main_pairs
def test_a_graph_keeps_its_scratch_to_itself(x, w):
    (left, left_values), (right, right_values) = on("cuda", (x.exact(4, 4096), w.exact(256, 4096)))
    graph, result = capture(lambda: neve.linear(left, right))
    neve.linear(*(side.of(torch.randn(2048, 4096, device="cuda"))[0] for side in (x, w)))
    sevens = [torch.full([2**size], 7, device="cuda") for size in range(8, 22) for _ in range(8)]
    graph.replay()
    assert torch.equal(result, (left_values @ right_values.T).bfloat16()) and all(
        (seven == 7).all() for seven in sevens
    )


@gpu_only
@no_memcheck
@main_pairs
def test_two_streams_at_once(x, w):
    problems = on("cuda", [(x.exact(tokens, 4096), w.exact(1024, 4096)) for tokens in (4, 100)])
    calls = [functools.partial(neve.linear, left[0], right[0]) for left, right in problems]
    assert_same_bits_side_by_side(calls, [(left[1] @ right[1].T + 0).bfloat16() for left, right in problems], 500)


@gpu_only
@no_memcheck
@pytest.mark.parametrize("tokens", [8, 512])
def test_weights_that_the_kernel_before_has_just_written(tokens):
    """A product starts, and prefetches, while that kernel still runs."""
    x, values = on("cuda", FP8_BLOCKS[0].exact(tokens, 2048))
    weights = [torch.randint(-1, 2, (2048, 2048), device="cuda") * 448.0 * 2**i for i in range(4)]
    w = neve.quantize(weights[0], "fp8", block=BLOCK)
    neve.linear(x, w)
    graph, results = capture(lambda: [neve.linear(x, neve.quantize(own, "fp8", block=BLOCK, out=w)) for own in weights])
    graph.replay()
    for result, own in zip(results, weights, strict=True):
        assert torch.equal(result, (values @ own.double().T).bfloat16())


@no_memcheck
@main_pairs
def test_quantised_operands_pass_through_torch_compile(device, x, w):
    torch.compiler.reset()
    (left, left_values), (right, right_values) = x.exact(7, 288), w.exact(40, 288)
    compiled = torch.compile(neve.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*on(device, (left, right))).cpu(), (left_values @ right_values.T).bfloat16())
