"""A layer's work before attention, against torch's operators in float64."""

import pytest
import torch
import torch.nn.functional as F

import neve
from tests.support.accuracy import assert_within_bound
from tests.support.memory import Embedded, assert_same_bits, poisoned, poisoned_allocations
from tests.support.products import BF16, FP32, STREAMED_PAIRS, Side, on, product
from tests.support.rows import table, turned

pytestmark = pytest.mark.curated
E4M3 = torch.float8_e4m3fn


def check(
    device, tokens, pair=STREAMED_PAIRS[0], *, heads=(6, 2), dims=(128, 128), pairs=64, normed="", cache_dtype=None,
    axes=None, **options,
):  # fmt: skip
    dtype, depth, eps, (q_heads, kv_heads) = pair[0].format, 256, 0.01, heads
    shapes = [(q_heads, dims[0]), (kv_heads, dims[0]), (kv_heads, dims[1])]
    widths = [count * width for count, width in shapes]
    x, norm_weight, bias = (torch.randn(shape).to(dtype) for shape in ((tokens, depth), (depth,), (sum(widths),)))
    (w, values), (cos, sin) = pair[1].of(torch.randn(sum(widths), depth) / 16), table(99, pairs, "cpu")
    weights = {f"{side}_weight": torch.randn(dims[0]).to(FP32 if side == "q" else dtype) for side in normed}
    positions, slots = torch.randint(99, (3, tokens)), torch.randperm(66)[:tokens] - 1
    rows = positions[axes if axes is not None else [0] * pairs].T
    scales = {} if cache_dtype is None else {"k_scale": torch.rand(kv_heads).to(device) + 0.5, "v_scale": 0.7}
    caches = [Embedded(poisoned((4, 16, kv_heads, width), cache_dtype or dtype, device)) for width in dims]

    def by_torch(dtype):
        offset = options.get("weight_offset", 0)
        normalized = F.rms_norm(x.to(dtype), [depth], norm_weight.to(dtype) + offset, eps)
        sums = product(normalized.double(), values.to(dtype).double(), bias).to(dtype)
        for side, part, shape in zip("qkv", sums.split(widths, 1), shapes, strict=True):
            part = part.unflatten(1, shape)
            if side in normed:
                part = F.rms_norm(part, shape[1:], weights[f"{side}_weight"].to(dtype) + offset, eps)
            turn = turned(options.get("interleaved", False))
            yield part if side == "v" else turn(part, cos.gather(0, rows), sin.gather(0, rows))

    before = on(device, (x, norm_weight, w, cos, sin, positions[0] if axes is None else positions))
    with poisoned_allocations():
        results = neve.project_qkv_(
            *before, *(cache.view for cache in caches), slots.to(device), eps=eps,
            **on(device, {"bias": bias, "axes": axes, **weights}), **scales, **options,
        )  # fmt: skip
    for result, exact, plain in zip(results, by_torch(torch.float64), by_torch(dtype), strict=True):
        assert_within_bound(result.cpu(), exact, plain)
    expected = [poisoned(cache.view.shape, cache.view.dtype, device) for cache in caches]
    neve.append_kv_(*expected, *results[1:], slots.to(device), **scales)
    assert_same_bits([cache.view for cache in caches], expected)
    for cache in caches:
        cache.assert_guards_intact()


@pytest.mark.parametrize("pair", STREAMED_PAIRS, ids=lambda pair: f"{pair[0]}-{pair[1]}")
def test_every_weight(device, pair):
    for tokens, normed in ((1, "qk"), (5, ""), (3, ""), (16, "qk"), (17, "qk")):
        check(device, tokens, pair, normed=normed)


@pytest.mark.parametrize(
    ("dims", "pairs", "interleaved"),
    [
        ((64, 64), 32, False),
        ((256, 256), 32, False),
        ((72, 72), 36, False),
        ((96, 96), 48, False),
        ((128, 128), 9, True),
        ((80, 80), 9, True),
        ((80, 80), 16, False),
        ((192, 128), 32, True),
    ],
)
@pytest.mark.parametrize("normed", ["", "qk", "k"])
def test_any_heads_and_any_part_of_them_turned(device, dims, pairs, interleaved, normed):
    check(device, 3, dims=dims, pairs=pairs, interleaved=interleaved, normed=normed, cache_dtype=E4M3)


@pytest.mark.parametrize("heads", [(1, 1), (4, 1), (16, 8), (32, 8), (64, 8)], ids=str)
def test_clusters_of_every_size_normalise_a_head(device, heads):
    for tokens, width in ((2, 128), (9, 64)):
        check(device, tokens, heads=heads, dims=(width, width), pairs=32, normed="qk", weight_offset=1.0)


@pytest.mark.parametrize("tokens", [2, 40])
def test_three_axes_and_a_cache_in_e5m2(device, tokens):
    check(device, tokens, axes=torch.randint(3, [64]), normed="qk", cache_dtype=torch.float8_e5m2)


def test_a_batch_invariant_token_has_the_same_bits_in_any_batch(device):
    x, w = (torch.randn(shape).to(device, BF16) for shape in ((40, 512), (256, 512)))
    caches, places = torch.zeros(2, 1, 40, 1, 64, dtype=BF16, device=device), torch.arange(40, device=device)

    def project(count):
        angles, own = table(40, 32, device), places[:count]
        return neve.project_qkv_(x[:count], None, w, *angles, own, *caches, own, batch_invariant=True)

    assert_same_bits(project(3), [whole[:3] for whole in project(40)])


@pytest.mark.parametrize("rows", [256, 416])
def test_rows_that_are_no_whole_heads_are_refused(rows):
    (x, _), (w, _), places = Side(BF16).exact(1, 64), Side(BF16).exact(rows, 64), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ValueError, match=f"w has {rows} rows. The 2 KV heads of k_cache and v_cache take 256, and"):
        neve.project_qkv_(x, None, w, *table(4, 32, "cpu"), places, *torch.zeros(2, 1, 4, 2, 64, dtype=BF16), places)
