"""The write into the caches of latent attention."""

import pytest
import torch

import neve
from tests.support.latent import E4M3, packed_latents
from tests.support.memory import Embedded, as_bytes, assert_same_bits

SLOTS = [5, -1, 0, 47, 48, 17]
WRITTEN = [0, 2, 3, 5]


def draw(device, dtype):
    latent, rope = torch.randn(len(SLOTS), 576, device=device).to(dtype).split(512, -1)
    return latent, rope, torch.tensor(SLOTS, device=device)


@pytest.mark.curated
@pytest.mark.parametrize("has_rope", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_packed_cache_has_flashmlas_layout(device, dtype, has_rope):
    latent, rope, slots = draw(device, dtype)
    latent[:, 128:256] *= 300
    cache = Embedded(torch.full((3, 16, 656 if has_rope else 528), 9, dtype=torch.uint8, device=device), margin=16)
    neve.append_latent_(cache.view, None, latent, rope if has_rope else None, slots)
    expected = torch.full((48, cache.view.shape[-1]), 9, dtype=torch.uint8)
    expected[slots[WRITTEN].cpu()] = packed_latents(latent.cpu(), rope[:, : 64 * has_rope].cpu())[WRITTEN]
    assert torch.equal(cache.view.flatten(0, 1).cpu(), expected)
    cache.assert_guards_intact()


def test_attention_reads_back_what_was_packed(device):
    latent, rope, slots = draw(device, torch.bfloat16)
    latent[0, :128], latent[0, 300] = 0, 3e38
    cache = torch.zeros(3, 16, 656, dtype=torch.uint8, device=device)
    neve.append_latent_(cache, None, latent, rope, slots)
    q, table = torch.zeros(1, 1, 576, dtype=torch.bfloat16, device=device), torch.zeros_like(slots[None, :1])
    out = neve.mla_attention(*q.split(512, -1), cache, None, table, slots[:1] + 1, scale=1.0, indices=slots[None, :1])
    runs, read = latent[0].float().view(4, 128), out.float().view(4, 128)
    assert ((read - runs).abs() <= runs.abs() / 15 + runs.abs().amax(-1, keepdim=True) * 2**-18).all()


@pytest.mark.parametrize("has_rope", [True, False])
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)
def test_views_of_one_pool_with_one_scale(device, cache_dtype, has_rope):
    latent, rope, slots = draw(device, torch.bfloat16)
    pool = torch.zeros(3, 16, 576, device=device).to(cache_dtype)
    caches = pool.split(512, -1) if has_rope else (pool[..., :512], None)
    neve.append_latent_(
        *caches, latent, rope if has_rope else None, slots, latent_scale=torch.tensor(0.5, device=device)
    )
    expected = torch.zeros(48, 576, device=device)
    expected[slots[WRITTEN], : 512 + 64 * has_rope] = (
        2 * torch.cat([latent, rope[:, : 64 * has_rope]], -1)[WRITTEN].float()
    )
    assert_same_bits(as_bytes(pool).flatten(), as_bytes(expected.to(cache_dtype)).flatten())


def test_a_rope_part_without_its_cache_is_refused():
    latent, rope, slots = draw("cpu", torch.bfloat16)
    with pytest.raises(ValueError, match="rope needs a rope_cache"):
        neve.append_latent_(latent.new_zeros(3, 16, 512), None, latent, rope, slots)
