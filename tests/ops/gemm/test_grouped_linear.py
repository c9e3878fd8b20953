"""The values of grouped products."""

import itertools

import pytest
import torch

import neve
from neve.compat.sgl_kernel import cublas_grouped_gemm
from tests.support.accuracy import assert_within_bound
from tests.support.graphs import capture
from tests.support.memory import Embedded, assert_same_bits, poisoned, poisoned_allocations
from tests.support.products import (
    BF16,
    CONVERTED_PAIRS,
    FP8_BLOCKS,
    FP32,
    INT4,
    PAIRS,
    ROW,
    W4A8,
    Side,
    every_grouped_tiling,
    force_w4a8,
    on,
    own_dtype,
)

MAIN_PAIRS = [
    (Side(BF16), Side(BF16)),
    (Side("fp8"), Side("fp8", (-1, -1))),
    FP8_BLOCKS,
    (Side(BF16), INT4),
    (Side(BF16), Side("mxfp4", packed=True)),
    W4A8[0],
]
main_pairs = pytest.mark.parametrize(("x", "w"), MAIN_PAIRS, ids=str)


def offsets_of(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def expected_of(x, w, spans, bias=None, rest=0.0):
    """`spans` are each segment's first row, end and matrix."""
    result = torch.full((len(x), w.shape[1]), rest, dtype=x.dtype, device=x.device)
    for first, end, matrix in spans:
        result[first:end] = x[first:end] @ w[matrix].T + (0 if bias is None else bias[matrix])
    return result


def spans_of(offsets):
    return [(first, end, matrix) for matrix, (first, end) in enumerate(itertools.pairwise(offsets.tolist()))]


def assert_exact(device, x, w, offsets, dtype=BF16, bias=None, spans=None, **options):
    """Rows that no segment owns are zeros in a new result, and stay as they are in `out`."""
    spans = spans_of(offsets) if spans is None else spans
    out = Embedded(poisoned((len(x[1]), w[1].shape[1]), dtype, device))
    arguments, options = on(device, ((x[0], w[0], offsets), {"bias": bias, **options}))
    with poisoned_allocations():
        results = (
            neve.grouped_linear(*arguments, **options, out_dtype=dtype),
            neve.grouped_linear(*arguments, **options, out=out.view),
        )
    out.assert_guards_intact()
    for result, rest in zip(results, (0.0, torch.nan), strict=True):
        expected = expected_of(x[1], w[1], spans, bias, rest).to(dtype)
        torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.curated
@pytest.mark.parametrize(("x", "w"), PAIRS + CONVERTED_PAIRS, ids=str)
def test_small_integers_give_the_exact_products(device, x, w):
    for counts, n, k, dtype in (([0, 5, 1], 8, 32, own_dtype(x, w)), ([3, 0, 130, 17], 201, 416, FP32)):
        bias = torch.randint(-4, 5, (len(counts), n)).to(dtype)
        assert_exact(device, x.exact(sum(counts), k), w.exact(len(counts), n, k), offsets_of(counts), dtype, bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("x", "w"), PAIRS, ids=str)
def test_every_tiling_is_exact(gpu, patch_steps, x, w):
    """With few blocks, so that each takes many turns."""
    counts = [300, 0, 1, 144, 97, 33]
    left, right, bias = (
        x.exact(sum(counts), 800),
        w.exact(len(counts), 328, 800),
        torch.randint(-4, 5, (6, 328)).float(),
    )
    force_w4a8(patch_steps)
    for _ in every_grouped_tiling(patch_steps):
        assert_exact(gpu, left, right, offsets_of(counts), own_dtype(x, w), bias)


@main_pairs
def test_empty_groups_may_have_weights_of_nan(device, x, w):
    for counts in ([0, 5, 0, 0, 130, 0], [0] * 6, [0, 0, 0, 0, 0, 135]):
        (right, values), unused = w.exact(6, 72, 288), torch.tensor(counts) == 0
        poison = getattr(right, "scale", right)
        poison.view(torch.uint8)[unused] = 0xFF
        assert_exact(device, x.exact(135, 288), (right, values), offsets_of(counts))


@pytest.mark.gpu
@pytest.mark.no_memcheck
@main_pairs
def test_a_graph_serves_any_sizes_of_groups(x, w):
    left, right, offsets = on("cuda", (x.exact(135, 288), w.exact(6, 72, 288), offsets_of([0, 5, 0, 0, 130, 0])))
    graph, result = capture(lambda: neve.grouped_linear(left[0], right[0], offsets))
    for counts in ([0] * 6, [0, 0, 0, 0, 0, 135], [20] * 6):
        offsets.copy_(offsets_of(counts))
        graph.replay()
        assert torch.equal(result, expected_of(left[1], right[1], spans_of(offsets)).bfloat16())


@main_pairs
def test_masked_rows(device, x, w):
    lens = torch.tensor([0, 7, 200, 500, -3])
    spans = [(200, 207, 1), (400, 600, 2), (600, 800, 3)]
    assert_exact(device, x.exact(1000, 160), w.exact(5, 40, 160), 200 * torch.arange(6), spans=spans, lens=lens)


@main_pairs
def test_segments_choose_their_weights(device, x, w):
    """There are more segments than a warp walks at once."""
    offsets, ids = offsets_of(torch.randint(4, [1100]).tolist()) + 3, torch.randint(-1, 4, [1100])
    spans = [(first, end, ids[segment]) for first, end, segment in spans_of(offsets) if 0 <= ids[segment] < 3]
    assert_exact(device, x.exact(int(offsets[-1]) + 5, 64), w.exact(3, 24, 64), offsets, spans=spans, weight_ids=ids)


def test_offsets_are_clamped_and_never_go_back(device):
    x, w = Side(BF16).exact(20, 64), Side(BF16).exact(4, 24, 64)
    assert_exact(device, x, w, torch.tensor([-5, 8, 3, 12, 99]), spans=[(0, 8, 0), (8, 12, 2), (12, 20, 3)])
    assert_exact(device, x, w, torch.tensor([4]), spans=[], weight_ids=torch.zeros(0, dtype=torch.int32))


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize(("x", "w"), [*MAIN_PAIRS, (Side("int8", ROW), Side("int8", ROW))], ids=str)
@pytest.mark.parametrize(("groups", "rows"), [(64, 200), (64, 3000), (16, 9000), (1024, 70000)])
def test_large_products_and_the_same_bits_in_any_batch(x, w, groups, rows):
    n, k = (1544, 2080) if groups < 1024 else (72, 128)
    offsets = torch.randint(rows, [groups + 1], device="cuda").sort().values
    (left, left_values), (right, right_values) = (
        x.of(torch.randn(rows, k, device="cuda")),
        w.of(torch.randn(groups, n, k, device="cuda") / 64),
    )
    result, spans = neve.grouped_linear(left, right, offsets), spans_of(offsets)
    plain = expected_of(left_values.bfloat16(), right_values.bfloat16(), spans)
    slack = 2**-11 * expected_of(left_values.abs(), right_values.abs(), spans) if x.format == "fp8" else 0
    assert_within_bound(result, expected_of(left_values, right_values, spans), plain, slack)

    # So many segments make it choose the smallest tile.
    ids, every_row = (
        torch.bucketize(torch.arange(rows, device="cuda"), offsets, right=True) - 1,
        torch.arange(rows + 1, device="cuda"),
    )
    assert_same_bits(neve.grouped_linear(left, right, every_row, weight_ids=ids), result)


def test_what_is_refused():
    x, w, offsets = torch.zeros(9, 64), torch.zeros(3, 8, 64), torch.zeros(4, dtype=torch.int32)
    for message, arguments, options in (
        (r"offsets must have shape \[4\] \(without weight_ids", (x, w, offsets[:3]), {}),
        (r"lens must have shape \[3\]", (x, w, offsets), {"lens": offsets}),
        (r"w must be \[G, N, K\]", (x, w[0], offsets), {}),
        (r"x must be \[rows, K\]", (x[None], w, offsets), {}),
        (r"same K, but their shapes are \[9, 64\] and \[3, 64, 8\]", (x, w.mT.contiguous(), offsets), {}),
        (r"bias must have shape \[3, 8\]", (x, w, offsets), {"bias": torch.zeros(9, 8)}),
    ):
        with pytest.raises(ValueError, match=message):
            neve.grouped_linear(*arguments, **options)


def test_a_list_of_differently_shaped_problems(device):
    shapes = (1, 8, 16), (33, 201, 1001), (0, 5, 8), (200, 64, 272)
    problems = [(Side(BF16).exact(m, k), Side(BF16).exact(n, k)) for m, n, k in shapes]
    xs, ws = (on(device, [problem[side][0] for problem in problems]) for side in (0, 1))
    outs = [poisoned((m, n), BF16, device) for m, n, _ in shapes]
    with pytest.raises(ValueError, match="problem 3 must be"):
        cublas_grouped_gemm(xs, ws, [*outs[:3], outs[0]], BF16)
    assert outs[0].isnan().all()
    cublas_grouped_gemm(xs, ws, outs, BF16)
    assert all(torch.equal(out.cpu(), (x[1] @ w[1].T).bfloat16()) for out, (x, w) in zip(outs, problems, strict=True))
