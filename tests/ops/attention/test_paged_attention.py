"""Shapes, formats and options, against float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import neve
from tests.support.batches import Batch, attend
from tests.support.gpus import tier_of
from tests.support.memory import assert_same_bits

pytestmark = pytest.mark.usefixtures("both_kernels")

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2

# Decoding at the tiles' edges, speculative steps, and prompts with and without a prefix.
MIXED = {"kv_lens": [1, 15, 16, 17, 33, 129, 700, 65, 300, 70, 261], "q_lens": [1, 1, 1, 1, 1, 1, 1, 4, 7, 70, 37]}


@pytest.mark.parametrize("width", [64, 128, 192, 256, 512])
@pytest.mark.parametrize("cache_dtype", [None, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_variant_serves_a_mixed_batch(device, dtype, cache_dtype, width):
    batch = Batch.random(device, **MIXED, heads=(16, 4), width=width, dtype=dtype, cache_dtype=cache_dtype)
    batch.check()
    batch.check(softcap=3.0)


@pytest.mark.curated
@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=str)
@pytest.mark.parametrize(
    ("width", "v_width"),
    [
        (8, 8),
        (32, 32),
        (72, 72),
        (80, 80),
        (96, 96),
        (136, 136),
        (248, 248),
        (192, 128),
        (64, 256),
        (128, 24),
        (264, 320),
    ],
)
def test_head_dims_between_the_variants(device, width, v_width, cache_dtype):
    Batch.random(device, **MIXED, width=width, v_width=v_width, cache_dtype=cache_dtype).check()


@pytest.mark.curated
@pytest.mark.parametrize(
    "heads", [(1, 1), (8, 8), (9, 3), (10, 2), (28, 4), (12, 6), (32, 8), (32, 2), (24, 1), (71, 1)], ids=str
)
def test_any_ratio_of_heads(device, heads):
    Batch.random(device, **MIXED, heads=heads, width=64).check()


@pytest.mark.curated
@pytest.mark.parametrize("page_size", [1, 3, 8, 16, 48, 256, 1000])
@pytest.mark.parametrize("layout", [{}, {"flat": True, "head_major": True}], ids=["table", "flat-head-major"])
def test_the_layout_does_not_change_a_bit(device, page_size, layout):
    batch = Batch.random(device, **MIXED)
    assert_same_bits(attend(batch.paged(page_size, **layout)), batch.check())


def every_option(device):
    return {
        "window": (100, 3),
        "causal": False,
        "softcap": 5.0,
        "scale": 0.11,
        "sinks": torch.linspace(-2, 6, 8, device=device).bfloat16(),
        "k_scale": torch.tensor([0.5, 1.3], device=device),
        "v_scale": torch.tensor(2.5, device=device),
    }


@pytest.mark.curated
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"scale": 0.3},
        {"scale": -0.1},
        {"scale": 0.0},
        {"softcap": 2.0},
        {"softcap": 50},
        {"softcap": 0},
        {"window": (0, 0)},
        {"window": (31, None)},
        {"window": (128, 7)},
        {"window": (20, 5), "causal": False},
        {"window": (None, 2), "causal": False},
        {"window": (40, None), "causal": False},
        {"window": (2**40, 2**40), "causal": False},
        {"k_scale": 0.25, "v_scale": 3},
    ],
    ids=str,
)
def test_options(device, options, batch_invariant):
    Batch.random(device, **MIXED).check(**options, batch_invariant=batch_invariant)


@pytest.mark.curated
@pytest.mark.parametrize(("dtype", "cache_dtype"), [(BF16, None), (BF16, E4M3), (FP16, E5M2)], ids=str)
def test_all_options_at_once(device, dtype, cache_dtype):
    Batch.random(device, **MIXED, dtype=dtype, cache_dtype=cache_dtype).check(**every_option(device))


@pytest.mark.parametrize("dtype", [torch.float32, FP16, BF16], ids=str)
def test_sinks_and_scales_in_any_float_type(device, dtype):
    per_head = torch.tensor([-200, -3, 0, 1, 4, 9, 200, -torch.inf], dtype=dtype, device=device)
    scales = torch.tensor([0.5, 2], dtype=dtype, device=device)
    Batch.random(device, [0, 5, 3000], [1, 9, 1]).check(sinks=per_head, k_scale=scales, v_scale=scales[1:])


@pytest.mark.parametrize("hint", [0, 1, 70, 10**12])
def test_a_wrong_hint_is_harmless(device, hint):
    Batch.random(device, **MIXED).check(max_q_len=hint)


@pytest.mark.parametrize("magnitude", [2.0**-100, 2.0**-20, 2.0**20, 2.0**100])
def test_bfloat16_queries_keep_their_range_beside_an_fp8_cache(device, magnitude):
    batch = Batch.random(device, [300, 40, 90], [1, 5, 70], cache_dtype=E4M3)
    batch.q = [q * magnitude for q in batch.q]
    batch.check(scale=0.125 / magnitude)


@pytest.mark.parametrize("cache_dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize(("queries", "dtype"), [(1, BF16), (40, BF16), (40, FP16)], ids=str)
def test_every_fp8_code_is_read_exactly(device, queries, dtype, cache_dtype):
    batch = Batch.random(device, [1], [queries], dtype=dtype, heads=(1, 1), width=256, cache_dtype=cache_dtype)
    batch.v = [torch.arange(256, dtype=torch.uint8, device=device).view(cache_dtype).view(1, 1, 256)]
    out, _ = attend(batch.paged(), causal=False)
    torch.testing.assert_close(out.float(), batch.v[0].float().expand_as(out), atol=0, rtol=0, equal_nan=True)


def test_a_dominant_key_gives_its_value_exactly(device):
    batch = Batch.random(device, [2000], [50], heads=(8, 8), width=64)
    chosen = torch.randperm(2000, generator=torch.Generator().manual_seed(0))[:50].to(device)
    batch.k = [batch.k[0].sign()]
    batch.q = [batch.k[0][chosen] * 256]
    assert_same_bits(attend(batch.paged(), causal=False)[0], batch.v[0][chosen])


def test_float32_on_the_cpu_agrees_with_torch():
    batch = Batch.random("cpu", [40], [40], width=20, dtype=torch.float32)
    dense = (x[0].transpose(0, 1) for x in (batch.q, batch.k, batch.v))
    expected = F.scaled_dot_product_attention(*dense, is_causal=True, enable_gqa=True).transpose(0, 1)
    torch.testing.assert_close(neve.paged_attention(**batch.paged()), expected)


@pytest.mark.gpu
@pytest.mark.curated
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    ("kv_lens", "q_lens", "heads"),
    [
        pytest.param([40000], None, (32, 8), id="one-long"),
        pytest.param([70001], None, (8, 1), id="one-head-on-every-block"),
        pytest.param([9000, *[130] * 50, 0, 9001], None, (32, 8), id="skewed"),
        pytest.param([i * 37 % 200 for i in range(450)], [i % 3 for i in range(450)], (8, 4), id="many-short"),
        pytest.param(
            [i * 53 % 700 for i in range(256)],
            None,
            (32, 32),
            id="a-request-for-each-thread",
            marks=pytest.mark.no_memcheck,
        ),
        pytest.param([3000, 2000, 5000, 900], [2, 5, 8, 9], (64, 8), id="speculative"),
        pytest.param([1100, 700, 4000], [1100, 1, 130], (8, 2), id="long-prompt"),
    ],
)
def test_batches_that_span_blocks(gpu, kv_lens, q_lens, heads, batch_invariant):
    Batch.random(gpu, kv_lens, q_lens, heads=heads).check(batch_invariant=batch_invariant)


@pytest.mark.no_memcheck
@settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_drawn_batches(device, data):
    longest = 3000 if device != "cpu" else 100
    lengths = data.draw(
        st.lists(st.tuples(st.integers(0, longest), st.integers(0, 3) | st.integers(0, 90)), min_size=1, max_size=9)
    )
    kv_heads = data.draw(st.sampled_from([1, 2, 3, 4, 8]))
    batch = Batch.random(
        device,
        *map(list, zip(*lengths, strict=True)),
        heads=(kv_heads * data.draw(st.integers(1, 18)), kv_heads),
        width=8 * data.draw(st.integers(1, 32)),
        v_width=8 * data.draw(st.integers(1, 32)),
        dtype=torch.float16 if tier_of(device) == "turing" else torch.bfloat16,
        cache_dtype=data.draw(st.sampled_from([None, E4M3])),
    )
    side = st.none() | st.integers(0, 400)
    batch.check(
        batch.paged(data.draw(st.integers(1, 70)), flat=data.draw(st.booleans()), head_major=data.draw(st.booleans())),
        causal=data.draw(st.booleans()),
        window=data.draw(st.tuples(side, side)),
        batch_invariant=data.draw(st.booleans()),
    )
