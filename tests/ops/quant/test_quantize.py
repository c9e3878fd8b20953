"""Blocks, scales and layouts."""

import dataclasses
import itertools

import pytest
import torch
from torch.utils import _pytree as pytree

import neve
from neve.ops.quant.result import Result, write_result
from tests.support.memory import Embedded, assert_same_bits, needs_gpu_memory, poisoned, poisoned_allocations
from tests.support.rows import BF16, FP16, FP32, Draw, every_dtype

pytestmark = pytest.mark.curated

BLOCKS = [None, (1, -1), (1, 16), (1, 128), (1, 512), (1, 96), (128, 128), (3, 32), (-1, 64), (2, -1), (-1, -1)]
CASES = [
    *({"format": "fp8", "block": block} for block in BLOCKS),
    *({"format": format, "block": block} for format in ("fp8_e5m2", "int8", "fp6") for block in BLOCKS[:4:3]),
    {"format": "int8", "block": (1, -1)},
    {"format": "fp6", "block": (128, 128)},
    {"format": "fp8", "block": (1, 128), "pow2": True, "scale_layout": "column"},
    {"format": "fp8", "block": (128, 128), "pow2": True, "scale_layout": "column"},
    {"format": "fp8", "pow2": True},
    {"format": "int8", "scale": 0.013},
    {"format": "fp8", "block": (1, 128), "scale": 0.3},
    {"format": "nvfp4", "scale": 0.004},
    *(
        {"format": format, "scale_layout": layout}
        for format in ("nvfp4", "mxfp4", "mxfp8")
        for layout in ("row", "swizzled")
    ),
]
FORMATS = ["fp8", "fp8_e5m2", "int8", "int4", "fp6", "nvfp4", "mxfp4", "mxfp8"]


def quantize(x, *arguments, **options):
    with poisoned_allocations():
        return neve.quantize(x, *arguments, **options)


def varied(device, shape, dtype=BF16):
    """Its magnitudes differ from place to place, so that a misplaced scale shows."""
    draw = Draw(device, FP32)
    rows, columns = draw(*shape[:-1], 1).exp(), draw(shape[-1] // 16 + 1).exp().repeat_interleave(16)[: shape[-1]]
    return (draw(*shape) * rows * columns).to(dtype)


def by_the_reference(x, like, given_constant=None, pow2=False):
    """What the plain PyTorch makes of x, on the CPU, whatever the device and the dispatch mode."""
    expected = pytree.tree_map(lambda tensor: poisoned(tensor.shape, tensor.dtype, "cpu"), like)
    buffers, block = (expected.data, expected.scale, expected.global_scale), like.block or (None, None)
    write_result(Result(*buffers, None, given_constant, like.format, *block, like.scale_layout, pow2), x.cpu())
    return expected


def assert_equals_the_reference(x, options):
    ours = quantize(x, **options)
    expected = by_the_reference(x, ours, options.get("scale"), options.get("pow2", False))
    assert_same_bits(pytree.tree_leaves(ours), pytree.tree_leaves(expected))
    return ours, expected


@pytest.mark.gpu
@pytest.mark.parametrize("options", CASES, ids=str)
def test_the_kernels_give_the_references_bits(gpu, options):
    shapes = [(3, 48), (129, 80), (2, 133, 1000), (2, 2, 3, 5, 2880), (4096,), (3, 53248), (0, 4096), (2, 0, 64)]
    shapes += [(5, 1001), (2, 20001), (7, 1)] if options["format"].startswith(("fp8", "int8", "mxfp8")) else []
    for shape, dtype in zip(shapes, itertools.cycle([BF16, FP16, FP32]), strict=False):
        if len(shape) > 1 or options.get("scale_layout") != "swizzled":
            ours, expected = assert_equals_the_reference(varied(gpu, shape, dtype), options)
            assert_same_bits(neve.dequantize(ours, dtype=dtype), neve.dequantize(expected, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_any_bits_in_give_the_references_bits(gpu, format):
    """Every bfloat16 value, NaN and infinity too: in rows of like size, and shuffled."""
    every = torch.arange(2**16, dtype=torch.int32).short().view(BF16)
    shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    x = torch.cat([every, shuffled]).view(-1, 256).to(gpu)
    for options in [{}] if "4" in format or format == "mxfp8" else [{}, {"block": (1, 16)}, {"block": (1, -1)}]:
        assert_equals_the_reference(x, {"format": format, **options})
    for scale in [] if format.startswith("mx") else [3e-38, 7e-19, 0.3, 1.9999999, 1e18, 3e38]:
        assert_equals_the_reference(x, {"format": format, "scale": scale})


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(("format", "largest"), [("fp8", 448), ("int8", 127)])
def test_each_block_is_divided_by_its_own_scale(device, format, largest, block):
    x = varied(device, (2, 131, 200))
    ours = quantize(x, format, block=block)
    restored = neve.dequantize(ours, dtype=FP32)
    rows, columns = (side if side > 0 else 999 for side in block or (-1, -1))
    matrices = [slice(None)] if block is None else range(2)
    data, scales, x, restored = (tensor.cpu() for tensor in (ours.data, ours.scale, x, restored))
    assert scales.shape == (() if block is None else (2, -(-131 // rows), -(-200 // columns)))
    for matrix, row, column in itertools.product(
        matrices, range(0, 131, rows * 5 if rows == 1 else rows), range(0, 200, columns)
    ):
        part = matrix, slice(row, row + rows), slice(column, column + columns)
        scale = x[part].float().abs().max() / largest
        assert scale == (scales if block is None else scales[matrix, row // rows, column // columns])
        quotients = x[part].float() / scale
        codes = (quotients.round() if format == "int8" else quotients).to(data.dtype)
        assert_same_bits([data[part], restored[part]], [codes, codes.float() * scale])


def test_nvfp4s_two_scales(device):
    x = varied(device, (9, 64))
    ours, groups = quantize(x, "nvfp4"), x.cpu().float().view(9, 4, 16)
    assert ours.global_scale.item() == groups.abs().max() / 2688 and ours.block == (1, 16) and ours.shape == x.shape
    assert_same_bits(ours.scale, (groups.abs().amax(-1) / 6 / ours.global_scale.cpu()).to(torch.float8_e4m3fn))
    error = (neve.dequantize(ours, dtype=FP32).cpu().view(9, 4, 16) - groups).abs()
    assert (error <= (ours.scale.float() * ours.global_scale).cpu()[..., None]).all()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(3, 48), (129, 80), (2, 256, 160)], ids=str)
def test_swizzled_scales_and_their_padding(device, format, shape):
    x = varied(device, shape)
    plain, swizzled = quantize(x, format), quantize(x, format, scale_layout="swizzled")
    rows, columns = plain.scale.shape[-2:]
    assert swizzled.scale.shape[-2:] == (-(-rows // 128) * 128, -(-columns // 4) * 4)
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    places = (r // 128 * -(-columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    expected = torch.zeros(swizzled.scale.shape, dtype=torch.uint8)
    expected.flatten(-2)[..., places] = plain.scale.view(torch.uint8).cpu()
    assert_same_bits([swizzled.scale.view(torch.uint8), neve.dequantize(swizzled)], [expected, neve.dequantize(plain)])


def test_scales_by_column_are_padded_for_tma(device):
    x = varied(device, (2, 5, 384))
    plain, by_column = (quantize(x, "fp8", block=(1, 128), scale_layout=layout) for layout in ("row", "column"))
    assert by_column.scale.stride() == (5, 1, 12)
    assert_same_bits([by_column.scale, neve.dequantize(by_column)], [plain.scale, neve.dequantize(plain)])


def test_scales_by_column_of_no_rows_can_be_written_again(device):
    x = torch.empty(0, 256, device=device)
    out = neve.quantize(x, "fp8", block=(1, 128), scale_layout="column")
    assert neve.quantize(x, "fp8", block=(1, 128), scale_layout="column", out=out).scale.shape == (0, 2)


def test_powers_of_two_are_rounded_up(device):
    x = varied(device, (9, 256))
    exact, rounded = (quantize(x, "fp8", block=(1, 128), pow2=pow2).scale for pow2 in (False, True))
    assert (rounded.frexp().mantissa == 0.5).all() and (exact <= rounded).all() and (rounded < 2 * exact).all()


@pytest.mark.parametrize("block", [None, (1, -1), (128, 128)], ids=str)
def test_static_scales_from_a_tensor(device, block):
    x = varied(device, (130, 300))
    dynamic = quantize(x, "fp8", block=block)
    given = dynamic.scale.reshape(1) if block is None else Embedded(dynamic.scale.T).view.T
    assert_same_bits(pytree.tree_leaves(quantize(x, "fp8", block=block, scale=given)), pytree.tree_leaves(dynamic))


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_and_extremes(device, format):
    x = torch.ones(4, 256, dtype=BF16, device=device)
    x[0], x[1], x[2, :128], x[3, 5] = 0, 1e-38, 0, 3e38
    for rows, block in itertools.product(
        (x, x[:1]), [None] if "x" in format or "4" in format else [None, (1, -1), (1, 128)]
    ):
        ours = quantize(rows, format, block=block)
        scales, restored = ours.scale.float(), neve.dequantize(ours)
        assert scales.isfinite().all() and (scales >= 0 if format == "nvfp4" else scales > 0).all()
        assert restored.isfinite().all() and (restored[rows == 0] == 0).all()


def test_a_static_scale_saturates(device):
    x = torch.tensor([1000, -1000, torch.inf, torch.nan], device=device)
    values = neve.dequantize(neve.quantize(x, "fp8", scale=1))
    assert values[:2].tolist() == [448, -448] and values[2:].isnan().all()
    assert neve.quantize(x, "int8", scale=1).data.tolist() == [127, -128, 127, 0]


@every_dtype
@pytest.mark.parametrize("format", FORMATS)
def test_views_in_and_out(device, format, dtype):
    x, block = varied(device, (5, 96), dtype), None if "x" in format or "4" in format else (1, 32)
    expected = quantize(x, format, block=block)
    for margin in (16, 3):
        data, scale = (
            Embedded(poisoned(y.shape, y.dtype, device), margin=margin) for y in (expected.data, expected.scale)
        )
        out = dataclasses.replace(expected, data=data.view, scale=scale.view)
        assert neve.quantize(Embedded(x, margin=margin).view, format, block=block, out=out) is out
        assert_same_bits([out.data, out.scale], [expected.data, expected.scale])
        restored = Embedded(poisoned(x.shape, dtype, device), margin=margin)
        assert_same_bits(neve.dequantize(out, dtype=dtype, out=restored.view), neve.dequantize(expected, dtype=dtype))
        for tensor in (data, scale, restored):
            tensor.assert_guards_intact()


@pytest.mark.gpu
def test_more_rows_than_a_grids_y_axis_has(gpu):
    for block in (None, (1, -1), (1, 48)):
        assert_equals_the_reference(varied(gpu, (70000, 128)), {"format": "fp8", "block": block})


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_rows_past_two_billion_elements():
    needs_gpu_memory(14)
    x = torch.zeros(131080, 16384, dtype=BF16, device="cuda")
    x[-8 - 128 :] = varied("cuda", (136, 16384))
    for operator in (
        neve.rms_norm,
        lambda x: neve.activation(x, "gelu"),
        lambda x: neve.activation(x, "silu", gated=True),
        *(
            lambda x, block=block: neve.dequantize(neve.quantize(x, "fp8", block=block))
            for block in (None, (1, 128), (128, 128))
        ),
    ):
        assert_same_bits(operator(x)[-9:], operator(x[-136:])[-9:])


def test_it_is_a_frozen_pytree():
    ours = neve.quantize(varied("cpu", (4, 32)), "nvfp4", scale_layout="swizzled")
    leaves, structure = pytree.tree_flatten(ours)
    again = pytree.tree_unflatten([x.clone() for x in leaves], pytree.treespec_loads(pytree.treespec_dumps(structure)))
    assert len(leaves) == 3 and (again.format, again.block, again.scale_layout) == ("nvfp4", (1, 16), "swizzled")
    assert_same_bits(neve.dequantize(again), neve.dequantize(ours))
    with pytest.raises(dataclasses.FrozenInstanceError):
        ours.format = "mxfp4"


@pytest.mark.no_memcheck
@pytest.mark.parametrize(
    "options",
    [{"format": "nvfp4", "scale_layout": "swizzled"}, {"format": "fp8", "block": (1, 128), "scale_layout": "column"}],
    ids=str,
)
def test_it_passes_between_compiled_functions(device, options):
    torch.compiler.reset()
    there, back = (
        torch.compile(f, fullgraph=True, dynamic=True) for f in (lambda x: neve.quantize(x, **options), neve.dequantize)
    )
    for tokens in (7, 300):
        x = varied(device, (tokens, 256))
        assert_same_bits(back(there(x)), neve.dequantize(neve.quantize(x, **options)))


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "e4m3"}, ValueError, "format must be one of 'fp8'"),
        ({"block": 128}, TypeError, r"block must be two integers"),
        ({"block": (0, 128)}, ValueError, "each side of block must be at least 1"),
        ({"block": (1, 24)}, neve.UnsupportedError, "multiple of 16 or the whole row"),
        ({"format": "nvfp4", "block": (1, 32)}, ValueError, r"block must be \(1, 16\) in nvfp4"),
        ({"format": "nvfp4", "pow2": True}, ValueError, "pow2 cannot go with nvfp4"),
        ({"format": "mxfp4", "scale": 1.0}, ValueError, "mxfp4 has no static scale"),
        ({"format": "mxfp4", "x": zeros(4, 33)}, ValueError, "multiple of 2, not 33"),
        ({"format": "fp6", "x": zeros(4, 36)}, ValueError, "multiple of 8, not 36"),
        ({"scale": 1.0, "pow2": True}, ValueError, "cannot go with scale"),
        ({"scale": -1.0}, ValueError, "scale must be finite"),
        ({"scale": zeros(1).int()}, TypeError, "scale must be .*float32"),
        ({"scale": zeros(4, dtype=FP32), "block": (1, -1)}, ValueError, r"scale must have shape \[4, 1\]"),
        ({"scale_layout": "swizzled"}, ValueError, "is for nvfp4, mxfp4 and mxfp8"),
        ({"out": neve.Quantized(zeros(4, 64), zeros(), format="int8")}, ValueError, "out is int8"),
    ],
)
def test_what_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        neve.quantize(**{"x": zeros(4, 64), "format": "fp8", **options})


def test_scales_that_do_not_fit_are_refused():
    x = neve.Quantized(
        zeros(576, 256, dtype=torch.float8_e4m3fn), zeros(4, 2, dtype=FP32), format="fp8", block=(128, 128)
    )
    with pytest.raises(ValueError, match=r"x.scale must have shape \[5, 2\]"):
        neve.dequantize(x)
    with pytest.raises(TypeError, match="x must be a Quantized"):
        neve.dequantize(x.data)
