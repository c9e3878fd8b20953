"""Blackwell's route through torch's scaled products. On Hopper FP8 is real, and the others are emulated."""

import contextlib
import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import neve
from neve.ops.gemm.dense import steps
from neve.ops.gemm.scaled import dense, grouped, operands
from tests.support import scaled_products
from tests.support.dry_run import dry_run
from tests.support.gpus import A100, B200
from tests.support.graphs import capture
from tests.support.memory import Embedded, assert_same_bits
from tests.support.products import BF16, FP16, ROW, Side, assert_accurate, assert_exact, on, product

BY_BLOCKS = [
    (Side(format, layout=layout), Side(format, layout="swizzled"))
    for format in ("mxfp8", "nvfp4", "mxfp4")
    for layout in ("row", "column", "swizzled")
]
PACKED = [(Side(format), Side(format, packed=True)) for format in ("nvfp4", "mxfp4")]
FP8 = [(Side("fp8", x), Side("fp8", w)) for x in (None, ROW) for w in (None, ROW)]
# The first rows and the last are nobody's, and one segment is empty.
OFFSETS = torch.tensor([3, 4, 4, 900, 1090])
pytestmark = pytest.mark.no_memcheck


@pytest.fixture
def emulated(device, patch_steps):
    """Counts torch's products. On the CPU no kernel runs, so a result can only have come from them."""
    for module in (dense, grouped):
        patch_steps(module, "torch_serves", lambda *_: True)
    if device != "cpu":
        patch_steps(operands, "major_version", lambda _: 10)
    calls = mock.Mock()
    for name in ("scaled_mm", "scaled_grouped_mm"):
        getattr(calls, name).side_effect = getattr(scaled_products, name)
        patch_steps(F, name, getattr(calls, name))
    yield calls, lambda: dry_run(B200) if device == "cpu" else contextlib.nullcontext()


@pytest.fixture
def real_fp8(patch_steps):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("torch's scaled products are not used before Hopper")
    patch_steps(operands, "major_version", lambda _: torch.cuda.get_device_capability()[0])
    assert dense.torch_serves("fp8", "bfloat16") and dense.torch_serves("fp8", "float16")
    patch_steps(dense, "scaled_mm_into", calls := mock.Mock(side_effect=dense.scaled_mm_into))
    return calls


def skip_packed_on_the_cpu(w, device):
    if w.packed and device == "cpu":
        pytest.skip("a kernel unpacks the weights")


def grouped_product(x, w, bias, start):
    for matrix, (first, end) in enumerate(itertools.pairwise(OFFSETS)):
        start[first:end] = product(x[first:end], w[matrix], bias[matrix])
    return start


@pytest.mark.parametrize(("x", "w"), BY_BLOCKS + PACKED, ids=str)
@pytest.mark.parametrize("leading", [(300,), (2, 150)], ids=str)
def test_the_scales_reach_torch_in_its_layout(emulated, device, x, w, leading):
    skip_packed_on_the_cpu(w, device)
    calls, on_blackwell = emulated
    exact, real = (
        (x.exact(*leading, 384), w.exact(208, 384)),
        (x.of(torch.randn(300, 384)), w.of(torch.randn(208, 384))),
    )
    with on_blackwell():
        assert_exact(device, *exact)
        assert_accurate(device, *real, bias=torch.randn(208))
    assert calls.scaled_mm.call_count == 2


@pytest.mark.parametrize(("x", "w"), BY_BLOCKS + PACKED, ids=str)
def test_segments_reach_torch_in_whole_tiles(emulated, device, x, w):
    skip_packed_on_the_cpu(w, device)
    calls, on_blackwell = emulated
    (left, x_values), (right, w_values), bias = x.exact(1100, 128), w.exact(4, 208, 128), torch.randn(4, 208).round()
    if w.format == "nvfp4" and x.layout != "row":  # One for each matrix, or for each half of its rows.
        factors = 2.0 ** torch.randint(-2, 3, (4, 1 + (x.layout == "swizzled")))
        right = dataclasses.replace(right, global_scale=factors.squeeze(1))
        w_values = 2 * w_values * factors.repeat_interleave(208 // factors.shape[1], 1)[..., None]
    arguments, out = (
        on(device, (left, right, OFFSETS)),
        Embedded(torch.full((1100, 208), 7.0, dtype=BF16, device=device)),
    )
    with on_blackwell():
        neve.grouped_linear(*arguments, bias=bias.to(device), out=out.view)
        cleared = neve.grouped_linear(*arguments, bias=bias.to(device))
    for result, start in ((out.view, 7.0), (cleared, 0.0)):
        expected = grouped_product(x_values, w_values, bias, torch.full((1100, 208), start))
        torch.testing.assert_close(result.cpu().float(), expected, rtol=2**-7, atol=2**-5)
    out.assert_guards_intact()
    assert calls.scaled_grouped_mm.call_count == 2


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_experts_take_it_for_their_first_product(emulated, device, format, interleaved):
    x, w_up, w_down = torch.randn(400, 256), torch.randn(3, 256, 256) / 16, torch.randn(3, 256, 128) / 16
    ids, weights = torch.rand(400, 4).argsort()[:, :3], torch.rand(400, 3)
    arguments = neve.quantize(x, format), *(neve.pack_weight(neve.quantize(w, format)) for w in (w_up, w_down))
    options = {"ids": ids, "weights": weights, "expert_map": torch.tensor([2, -1, 0, 1]), "interleaved": interleaved}
    expected = neve.moe(*arguments, **options)
    torch.testing.assert_close(
        neve.moe(*on(device, arguments), **on(device, options)).cpu(), expected, rtol=0.02, atol=0.02
    )
    assert emulated[0].scaled_grouped_mm.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("x", "w"), FP8, ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_fp8_runs_through_torch(real_fp8, x, w, dtype):
    assert_exact("cuda", x.exact(3, 67, 384), w.exact(208, 384), dtype, margin=3)
    for bias in (torch.randn(208), torch.randn(208).to(dtype)):
        assert_accurate("cuda", x.of(torch.randn(129, 2048)), w.of(torch.randn(208, 2048)), dtype, bias)
    (left, x_values), (right, w_values) = x.exact(128, 128), w.exact(16, 128)
    neve.add_linear_(residual := torch.ones(128, 16, dtype=dtype, device="cuda"), *on("cuda", (left, right)))
    assert_same_bits(residual, (product(x_values, w_values).to(dtype) + 1))
    assert real_fp8.call_count == 4


@pytest.mark.gpu
@pytest.mark.parametrize(("x", "w"), FP8, ids=str)
def test_grouped_fp8_runs_through_torch_in_a_graph(real_fp8, patch_steps, x, w):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("torch has grouped FP8 only on Hopper")
    patch_steps(F, "scaled_grouped_mm", calls := mock.Mock(side_effect=F.scaled_grouped_mm))
    (left, x_values), (right, w_values), bias = x.exact(1100, 128), w.exact(4, 208, 128), torch.zeros(4, 208)
    arguments = on("cuda", (left, right, torch.zeros_like(OFFSETS)))
    graph, result = capture(lambda: neve.grouped_linear(*arguments))
    arguments[2].copy_(OFFSETS)
    graph.replay()
    assert_same_bits(result, grouped_product(x_values, w_values, bias, torch.zeros(1100, 208)).to(BF16))
    assert calls.called


@pytest.mark.gpu
def test_a_format_that_torch_refuses_stays_with_our_kernel(patch_steps):
    if torch.cuda.get_device_capability()[0] >= 10:
        pytest.skip("torch has the format on this GPU")
    patch_steps(operands, "major_version", lambda _: 10)
    assert not dense.torch_serves("mxfp4", "bfloat16")
    assert_exact("cuda", Side("mxfp4").exact(300, 256), Side("mxfp4").exact(208, 256))


@pytest.mark.parametrize(
    ("gpu", "x", "w", "shape", "options"),
    [
        (A100, Side("mxfp8"), Side("mxfp8"), (300, 208, 256), {}),
        (B200, Side("mxfp8"), Side("mxfp8"), (100, 208, 256), {}),
        (B200, Side("mxfp8"), Side("mxfp8"), (300, 200, 256), {}),
        (B200, Side("mxfp8"), Side("mxfp8"), (300, 208, 160), {}),
        (B200, Side("mxfp8"), Side("mxfp8"), (300, 208, 256), {"batch_invariant": True}),
        (B200, Side("nvfp4"), Side("nvfp4"), (300, 208, 256), {"out_dtype": FP16}),
        (B200, Side("mxfp8"), Side("mxfp4"), (300, 208, 256), {}),
        (B200, Side(BF16), Side("nvfp4"), (300, 208, 256), {}),
        (B200, Side("fp8", (1, 128)), Side("fp8", (128, 128)), (300, 208, 256), {}),
    ],
    ids=lambda value: getattr(value, "target_name", str(value)),
)
def test_other_calls_go_to_our_kernels(patch_steps, gpu, x, w, shape, options):
    patch_steps(dense, "torch_serves", lambda *_: True)
    patch_steps(steps, "choose_forms", mock.Mock(side_effect=LookupError("our kernel")))
    left, right = x.exact(shape[0], shape[2])[0], w.exact(*shape[1:])[0]
    with dry_run(gpu), pytest.raises(LookupError, match="our kernel"):
        neve.linear(left, right, **options)
