"""NVFP4 caches, and RoPE inside attention."""

import pytest
import torch

import neve
from tests.support.batches import Batch, attend
from tests.support.peer_attention import as_nvfp4, assert_matches_rotated

pytestmark = pytest.mark.curated

LENGTHS = {"kv_lens": [1, 129, 700, 40], "q_lens": [1, 1, 70, 45]}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "page_size"), [(16, 16), (80, 1), (128, 16), (256, 8), (512, 16)])
def test_nvfp4_caches(device, width, page_size, dtype):
    batch = Batch.random(device, **LENGTHS, width=width, dtype=dtype)
    arguments, scales = as_nvfp4(batch, page_size), {"k_scale": 0.5, "v_scale": 3.0}
    batch.assert_matches(*attend(arguments, neve.paged_attention, **scales), **scales)


def test_nvfp4_values_are_read_exactly(device):
    batch = Batch.random(device, [1], heads=(4, 4))
    out, _ = attend(as_nvfp4(batch), neve.paged_attention)
    assert torch.equal(out, batch.v[0].bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("width", "theta", "scale"), [(64, 1e4, 1.0), (72, 1e4, 0.1), (128, 5e5, 8.0), (512, 1e4, 1.0)]
)
def test_rope_inside_attention(device, width, theta, scale, dtype):
    batch = Batch.random(device, **LENGTHS, width=width, dtype=dtype)
    for arguments, operator in (
        (batch.paged(), neve.paged_attention),
        (batch.ragged(), neve.ragged_attention),
    ):
        out, _ = attend(arguments, operator, rope_theta=theta, rope_scale=scale)
        assert_matches_rotated(batch, out, theta, scale)


@pytest.mark.parametrize("cache", ["fp8", "nvfp4"])
def test_rope_on_a_narrow_cache(device, cache):
    batch = Batch.random(device, **LENGTHS, cache_dtype=torch.float8_e4m3fn)
    arguments = as_nvfp4(batch) if cache == "nvfp4" else batch.paged()
    assert_matches_rotated(batch, attend(arguments, neve.paged_attention, rope_theta=1e4)[0], 1e4, 1.0)


@pytest.mark.gpu
def test_rope_stays_accurate_at_late_positions(gpu):
    batch = Batch.random(gpu, [200_000], heads=(8, 1), width=64, dtype=torch.float16)
    assert_matches_rotated(batch, attend(batch.paged(), neve.paged_attention, rope_theta=1e4)[0], 1e4, 1.0)
