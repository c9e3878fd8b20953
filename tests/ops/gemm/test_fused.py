"""GEMMs with a norm before them, or an activation or the residual's sum after them."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import neve
from neve.ops.gemm.dense import tiling
from neve.ops.gemm.streamed import plan
from neve.runtime.operator import forget_signatures
from tests.support.accuracy import assert_within_bound
from tests.support.graphs import assert_same_bits_back_to_back, capture
from tests.support.memory import assert_same_bits, poisoned_allocations
from tests.support.products import (
    BF16,
    CONVERTED_PAIRS,
    FP8_BLOCKS,
    FP16,
    FP32,
    INT4,
    PAIRS,
    ROW,
    STREAMED_PAIRS,
    Side,
    on,
    own_dtype,
    product,
)
from tests.support.rows import GATES, between_guards, gated

EVERY_PAIR = list(dict.fromkeys([*STREAMED_PAIRS, *PAIRS, *CONVERTED_PAIRS]))
PLAIN_X = [(x, w) for x, w in EVERY_PAIR if not isinstance(x.format, str)]
MAIN_PAIRS = [(Side(BF16), Side(BF16)), (Side(FP16), Side("fp8", ROW)), (Side(BF16), INT4)]
main_pairs = pytest.mark.parametrize(("x", "w"), MAIN_PAIRS, ids=str)
# A token, blocks for each token, one fragment of tokens and two. Rows end within a strip, and K within a step. The last
# two are not streamed: K ends within a line, or the tokens are too many.
SHAPES = [(1, 2, 256), (5, 202, 768), (3, 2000, 256), (13, 1104, 1280), (5, 202, 288), (40, 202, 288)]


def small_integers(*shape):
    return torch.randint(-4, 5, shape).float()


def added(device, before, x, w, **options):
    def add(residual):
        neve.add_linear_(residual.copy_(before), *on(device, (x, w)), **on(device, options))
        return residual

    with poisoned_allocations():
        return between_guards(add, before.shape, before.to(device)).cpu()


def normed(device, shape, dtype, *operands, **options):
    def multiply(out):
        return neve.norm_linear(*on(device, operands), **on(device, options), out=out)

    with poisoned_allocations():
        return between_guards(multiply, shape, torch.empty(0, dtype=dtype, device=device)).cpu()


def assert_exact_norm(device, dtype, w, tokens, features, depth):
    """A row of one power of two with either sign is normalised to its signs."""
    signs, (weight, values) = torch.randint(2, (tokens, depth)) * 2.0 - 1, w.exact(features, depth)
    x, norm_weight = signs * 2.0 ** torch.randint(-6, 7, (tokens, 1)), torch.randint(-2, 2, [depth]).to(dtype)
    result = normed(device, (tokens, features), FP32, x.to(dtype), norm_weight, weight, eps=0, weight_offset=1)
    assert torch.equal(result, product(signs.double() * (norm_weight + 1), values).float())


@pytest.mark.curated
@pytest.mark.parametrize(("x", "w"), EVERY_PAIR, ids=str)
def test_small_integers_are_added_and_gated_exactly(device, x, w):
    for (m, n, k), dtype in zip(SHAPES, itertools.cycle([FP32, own_dtype(x, w)])):
        (left, left_values), (right, right_values), bias = x.exact(m, k), w.exact(n, k), small_integers(n)
        sums, before = product(left_values, right_values, bias), small_integers(m, n).to(dtype)
        # The product may be rounded before it is added.
        result = added(device, before, left, right, bias=bias)
        assert ((result == (before + sums).to(dtype)) | (result == before + sums.to(dtype))).all()

        options = {"activation": "relu2", "interleaved": m % 2 == 0 or m == 5, "limit": 8.0}
        operands = on(device, {"x": left, "w": right, "bias": bias})
        result = neve.linear(**operands, **options, out_dtype=FP32)
        assert torch.equal(result.cpu(), gated(sums, **options).float())


@pytest.mark.curated
@pytest.mark.parametrize(("x", "w"), PLAIN_X, ids=str)
def test_rows_of_one_magnitude_are_normalised_exactly(device, x, w):
    for m, n, k in SHAPES:
        assert_exact_norm(device, x.format, w, m, n - 1, k)


@pytest.mark.parametrize(("x", "w"), STREAMED_PAIRS, ids=str)
def test_real_values_are_within_the_bound(device, x, w):
    dtype, depth = x.format, 2304
    (weight, values), bias = w.of(torch.randn(400, depth) / 40), torch.randn(400).to(dtype)
    norm_weight = (1 + torch.randn(depth) / 4).to(dtype)
    for tokens, activation in zip((1, 7, 12, 16, 150), GATES, strict=True):
        rows = (torch.randn(tokens, depth) * torch.randn(tokens, 1).exp() * torch.randn(depth).exp()).to(dtype)
        before = torch.randn(tokens, 400).to(dtype)

        def sums(rows, dtype):
            return product(rows.double(), values.to(dtype).double(), bias).to(dtype)

        def by_torch(dtype, rows=rows, activation=activation):
            return gated(sums(F.rms_norm(rows.to(dtype), [depth], norm_weight.to(dtype), 0.01), dtype), activation)

        result = normed(
            device, (tokens, 200), dtype, rows, norm_weight, weight, eps=0.01, bias=bias, activation=activation
        )
        assert_within_bound(result, by_torch(torch.float64), by_torch(dtype))
        result = added(device, before, rows, weight, bias=bias)
        assert_within_bound(result, before + sums(rows, torch.float64), before + sums(rows, dtype))


@pytest.mark.parametrize("magnitude", [0, 2.0**-22, 30000])
def test_float16_rows_far_from_one_lose_nothing(device, magnitude):
    signs, w = torch.randint(2, (2, 256)) * 2.0 - 1, small_integers(8, 256).half()
    result = normed(device, (2, 8), FP32, (signs * magnitude).half(), torch.full([256], 8).half(), w, eps=0)
    assert torch.equal(result, 8 * bool(magnitude) * signs @ w.float().T)


@pytest.mark.parametrize(("tokens", "features"), [(3, 40), (16, 1152), (50, 40)])
@pytest.mark.parametrize("weight_dtype", [None, BF16, FP32], ids=str)
def test_the_normalised_rows_are_returned(device, tokens, features, weight_dtype):
    x, w = torch.randn(tokens, 1, 1152).to(device, BF16), torch.eye(1152)[:features].to(device, BF16)
    weight = weight_dtype and torch.randn(1152).to(device, weight_dtype)
    with poisoned_allocations():
        result, normalized = neve.norm_linear(x, weight, w, return_normalized=True)
    exact = F.rms_norm(x.double(), [1152], None if weight is None else weight.double(), 1e-6)
    assert_within_bound(normalized, exact, exact.bfloat16())
    plain = F.rms_norm(x, [1152], eps=1e-6) * (1 if weight is None else weight.to(BF16))
    assert_within_bound(result, exact[..., :features], plain[..., :features])
    # Only a kernel that folds the norm in rounds x before the factor, and so multiplies other rows than it returns.
    if device == "cpu" or tokens > plan.MOST_TOKENS or weight_dtype == FP32:
        assert torch.equal(result, normalized[..., :features])


@pytest.mark.gpu
@main_pairs
@pytest.mark.parametrize(("tiles", "fillers"), [(1, 0), (3, 2), (19, 0)])
def test_any_share_of_the_rows_and_any_distance_of_prefetch(gpu, patch_steps, x, w, tiles, fillers):
    patch_steps(plan, "spread", lambda _, __, products, *more: (tiles, products * tiles + fillers))
    for tokens, depth, prefetched in ((1, 4352, 0), (4, 256, 1 << 20), (9, 768, 1 << 30), (16, 256, 1)):
        patch_steps(plan, "_PREFETCHED_BYTES", prefetched)
        assert_exact_norm(gpu, x.format, w, tokens, 301, depth)
        (left, left_values), (right, right_values) = x.exact(tokens, depth), w.exact(301, depth)
        before = small_integers(tokens, 301)
        assert torch.equal(added(gpu, before, left, right), (before + product(left_values, right_values)).float())


@pytest.mark.gpu
@pytest.mark.parametrize(("x", "w"), [*MAIN_PAIRS[1:], FP8_BLOCKS], ids=str)
def test_every_tiling_of_the_dense_kernel_adds_alike(gpu, patch_steps, x, w):
    tilings = []

    def each_in_turn(shape, variant, card, may_skip_swap, batch_invariant):
        tilings[:] = tilings or tiling.candidates(shape._replace(tokens=4096), variant, card, may_skip_swap)
        return tilings.pop()

    patch_steps(tiling, "choose_tiling", each_in_turn)
    patch_steps(tiling, "most_blocks", lambda *_: 14)
    (left, left_values), (right, right_values) = x.exact(70, 2080), w.exact(136, 2080)
    before = torch.randn(70, 136).to(own_dtype(x, w))
    expected = before + product(left_values, right_values).to(before.dtype)
    while True:
        forget_signatures()
        forced = tilings[-1:]
        assert torch.equal(added(gpu, before, left, right, batch_invariant=True), expected), forced
        if not tilings:
            break


@main_pairs
@pytest.mark.parametrize("shape", [(), (2, 3), (3, 70), (4100,)], ids=str)
def test_leading_dimensions_and_cublas(device, x, w, shape):
    (weight, values), rows, dtype = w.exact(32, 256), Side(x.format).exact(*shape, 256), x.format
    for bias in (None, small_integers(32).to(dtype)):
        sums, before = product(rows[1], values, bias), small_integers(*shape, 32).to(dtype)
        if shape:
            assert torch.equal(added(device, before, rows[0], weight, bias=bias), (before + sums).to(dtype))
        result = neve.linear(*on(device, (rows[0], weight)), bias=on(device, bias), activation="relu2", limit=2.0)
        assert torch.equal(result.cpu(), gated(sums, "relu2", limit=2.0).to(dtype))


def test_a_batch_of_weights(device):
    (x, x_values), (w, w_values) = Side(BF16).exact(3, 5, 64), Side(BF16).exact(3, 24, 64)
    sums, before = product(x_values, w_values), small_integers(3, 5, 24).bfloat16()
    assert torch.equal(added(device, before, x, w), (before + sums).bfloat16())
    result = neve.linear(x.to(device), w.to(device), activation="relu2", out_dtype=FP32)
    assert torch.equal(result.cpu(), gated(sums, "relu2").float())


@main_pairs
def test_a_batch_invariant_row_has_the_same_bits_in_any_batch(device, x, w):
    rows, norm_weight = (torch.randn(shape).to(device, x.format) for shape in ((140, 512), (512,)))
    up, down = on(device, (w.of(torch.randn(512, 512) / 20)[0], w.of(torch.randn(512, 256) / 20)[0]))

    def mlp(residual):
        hidden = neve.norm_linear(residual, norm_weight, up, activation="silu", batch_invariant=True)
        neve.add_linear_(residual, hidden, down, batch_invariant=True)
        return residual

    whole = mlp(rows.clone())
    for count in (1, 9, 33):
        assert_same_bits(mlp(rows[:count].clone()), whole[:count])


@main_pairs
def test_no_tokens_and_no_features(device, x, w):
    for m, n in ((0, 8), (3, 0)):
        rows, weight = torch.ones(m, 128).to(device, x.format), w.of(torch.randn(n, 128, device=device))[0]
        result, normalized = neve.norm_linear(rows, None, weight, eps=0, activation="silu", return_normalized=True)
        assert result.shape == (m, n // 2) and torch.equal(normalized, rows)
        neve.add_linear_(rows.new_empty(m, n), rows, weight)


@pytest.mark.gpu
@pytest.mark.no_memcheck
@main_pairs
@pytest.mark.parametrize(
    "shape", [(1, 128256, 4096), (16, 28672, 4096), (3, 4096, 14336), (16, 4096, 4096), (16, 4096, 14336)], ids=str
)
def test_a_models_sizes(x, w, shape):
    m, n, k = shape
    (rows, row_values), (weight, values) = (
        x.of(torch.randn(m, k, device="cuda")),
        w.of(torch.randn(n, k, device="cuda") / 64),
    )
    before = torch.randn(m, n, device="cuda").to(x.format)
    neve.add_linear_(result := before.clone(), rows, weight)
    assert_within_bound(result, before + product(row_values, values), before + product(rows, values.to(x.format)))


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_weights_that_the_kernel_before_has_just_written():
    x, values = on("cuda", Side(BF16).exact(2, 2048))
    weights = [torch.randint(-1, 2, (2048, 2048), device="cuda") * 448.0 * 2**i for i in range(4)]
    w, sums = neve.quantize(weights[0], "fp8", block=ROW), torch.zeros(4, 2, 2048, device="cuda")

    def add_each():
        sums.zero_()
        for residual, own in zip(sums, weights, strict=True):
            neve.add_linear_(residual, x, neve.quantize(own, "fp8", block=ROW, out=w))

    add_each()
    capture(add_each)[0].replay()
    assert torch.equal(sums, (values @ torch.stack(weights).double().mT).float())


@pytest.mark.gpu
@pytest.mark.no_memcheck
@main_pairs
@pytest.mark.parametrize("tokens", [1, 16, 40])
def test_a_chain_whose_kernels_overlap(x, w, tokens):
    first, norm_weight = (torch.randn(shape, device="cuda").to(x.format) for shape in ((tokens, 1024), (1024,)))
    up, down = (w.of(torch.randn(shape, device="cuda") / 64)[0] for shape in ((4096, 1024), (1024, 2048)))

    def chain(between):
        residual = first.clone()
        for _ in range(20):
            hidden = neve.norm_linear(residual, norm_weight, up, activation="silu")
            between()
            neve.add_linear_(residual, hidden, down)
            between()
        return residual

    assert_same_bits_back_to_back(chain, 200)


def test_what_is_refused():
    x, w = (torch.zeros(shape, dtype=BF16, device="meta") for shape in ((4, 64), (10, 64)))
    for error, message, call in (
        (ValueError, "an even number of rows, not 9", lambda: neve.linear(x, w[:9], activation="silu")),
        (ValueError, "activation must be one of", lambda: neve.linear(x, w, activation="swiglu")),
        (ValueError, "interleaved and limit need an activation", lambda: neve.linear(x, w, limit=7.0)),
        (ValueError, r"out must have shape \[4, 5\]", lambda: neve.linear(x, w, activation="silu", out=x[:, :10])),
        (ValueError, r"norm_weight must have shape \[64\]", lambda: neve.norm_linear(x, x[0, :8], w)),
        (TypeError, "x must be a tensor, not Quantized", lambda: neve.norm_linear(neve.quantize(x, "fp8"), None, w)),
        (ValueError, r"residual must have shape \[4, 10\]", lambda: neve.add_linear_(x.clone(), x, w)),
    ):
        with pytest.raises(error, match=message):
            call()
