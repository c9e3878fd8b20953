"""MLA as attention with one KV head, so that it can take a `Batch`."""

import torch

import neve
from tests.support.batches import Batch

LATENT_SCALE = 192**-0.5
E4M3 = torch.float8_e4m3fn


def latent_batch(device, kv_lens, q_lens=None, heads=16, widths=(512, 64), **options):
    batch = Batch.random(device, kv_lens, q_lens, heads=(heads, 1), width=sum(widths), v_width=8, **options)
    return Batch(batch.q, batch.k, [k[..., : widths[0]] for k in batch.k])


def mla(q, k_cache, v_cache, *, separate=False, packed=False, k_scale=None, v_scale=None, **options):
    """With `packed`, the cache must hold values that `make_packable` has made."""
    assert k_scale == v_scale
    width = v_cache.shape[-1]
    parts = [*q.tensor_split([width], -1), *k_cache[:, :, 0].tensor_split([width], -1)]
    if packed:
        parts[2:] = packed_latents(*parts[2:], scales=parts[2][..., ::128].float().contiguous()), None
    parts = [None if x is None or x.shape[-1] == 0 else x.contiguous() if separate else x for x in parts]
    return neve.mla_attention(*parts, **{"scale": LATENT_SCALE} | options, latent_scale=k_scale)


def packed_latents(latent, rope, scales=None):
    """Rows in FlashMLA's layout."""
    runs = latent.float().unflatten(-1, (-1, 128))
    scales = runs.abs().amax(-1) / 448 if scales is None else scales
    parts = (runs / scales[..., None]).flatten(-2).to(E4M3), scales, rope
    return torch.cat([x.contiguous().view(torch.uint8) for x in parts if x.shape[-1]], -1)


def make_packable(batch):
    """Makes each run of 128 latents e4m3 codes times a scale that 16 bits hold with them. Its first code is 1."""
    for k in batch.k:
        runs = k[..., :512].unflatten(-1, (-1, 128))
        scales = torch.tensor([0.75, 2.0, 0.125, 1.25, 0.5])[torch.randint(5, (*runs.shape[:-1], 1))].to(k.device)
        runs.copy_(runs.to(E4M3).float().index_fill(-1, torch.tensor([0], device=k.device), 1) * scales)
    return batch
