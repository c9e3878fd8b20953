import pytest
import torch

import neve
from tests.support.memory import Embedded, assert_same_bits, poisoned

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def randn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def written(rows, slots, cache):
    """A poisoned cache after a token-by-token write."""
    expected = poisoned(cache.shape, cache.dtype, cache.device).flatten(0, 1)
    for row, slot in zip(rows, slots, strict=True):
        if 0 <= slot < len(expected):
            expected[slot] = row
    return expected.view(cache.shape)


@pytest.mark.curated
@pytest.mark.parametrize("cache_dtype", [None, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("page_size", "heads", "width", "v_width"), [(16, 2, 128, 128), (1, 3, 72, 8), (5, 9, 576, 64)]
)
def test_tokens_land_in_their_slots_and_nowhere_else(device, dtype, cache_dtype, page_size, heads, width, v_width):
    cache_dtype = cache_dtype or dtype
    capacity = 20 * page_size
    slots = [0, 17, -1, capacity - 1, capacity, 3, 2**32 + 1, -(2**40), 4]
    rows = [randn(len(slots), heads, size, device=device, dtype=dtype) for size in (width, v_width)]
    caches = [Embedded(poisoned((20, heads, page_size, size), cache_dtype, device)) for size in (width, v_width)]
    head_major = [cache.view.transpose(1, 2) for cache in caches]
    assert neve.append_kv_(*head_major, *rows, torch.tensor(slots, device=device)) is None
    for cache, view, source in zip(caches, head_major, rows, strict=True):
        assert_same_bits(view, written(source.to(cache_dtype), slots, view))
        cache.assert_guards_intact()


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)
def test_values_are_divided_by_their_scales(device, cache_dtype):
    k = randn(7, 2, 64, device=device)
    caches = poisoned((2, 1, 7, 2, 64), cache_dtype, device)
    per_head = torch.tensor([0.03, 1.7])
    neve.append_kv_(*caches, k, k, torch.arange(7, device=device), k_scale=per_head.to(device), v_scale=0.3)
    assert_same_bits(caches[0, 0], (k.cpu().float() / per_head[:, None]).to(cache_dtype))
    assert_same_bits(caches[1, 0], (k.cpu().float() / torch.tensor([0.3])).to(cache_dtype))


@pytest.mark.parametrize(
    ("cache_dtype", "expected"),
    [(E4M3, [448, -448, 448, 448, 16, 20, 0, torch.nan]), (E5M2, [1024, -57344, 57344, 57344, 16, 20, 0, torch.nan])],
    ids=str,
)
def test_fp8_saturates_and_rounds_to_even(device, cache_dtype, expected):
    k = torch.tensor([1000, -1e6, 3e38, torch.inf, 17, 19, 1e-38, torch.nan], device=device).bfloat16().view(1, 1, 8)
    caches = torch.zeros(2, 1, 1, 1, 8, device=device).to(cache_dtype)
    neve.append_kv_(*caches, k, k, torch.zeros(1, dtype=torch.int32, device=device))
    torch.testing.assert_close(
        caches.float().view(2, 8).cpu(), torch.tensor([expected] * 2), atol=0, rtol=0, equal_nan=True
    )


def test_a_repeated_slot_spoils_no_other(device):
    k = randn(4, 2, 64, device=device)
    caches = torch.zeros(2, 1, 4, 2, 64, dtype=k.dtype, device=device)
    neve.append_kv_(*caches, k, k, torch.tensor([0, 2, 0, 0], device=device))
    assert_same_bits(caches[:, 0, 2], torch.stack([k[1], k[1]]))
    assert not caches[:, 0, 1::2].any()


def test_more_tokens_than_a_grid_has_rows(device):
    k = randn(70000, 1, 8, device=device)
    caches = poisoned((2, 4375, 16, 1, 8), k.dtype, device)
    neve.append_kv_(*caches, k, -k, torch.arange(69999, -1, -1, device=device))
    assert_same_bits(caches.flatten(1, 2), torch.stack([k.flip(0), -k.flip(0)]))
