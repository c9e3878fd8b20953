"""MLA as attention with one KV head, so that it can take a `Batch`."""

import neve
from tests.support.batches import Batch

LATENT_SCALE = 192**-0.5


def latent_batch(device, kv_lens, q_lens=None, heads=16, **options):
    batch = Batch.random(device, kv_lens, q_lens, heads=(heads, 1), width=576, v_width=8, **options)
    return Batch(batch.q, batch.k, [k[..., :512] for k in batch.k])


def mla(q, k_cache, v_cache, *, causal, separate=False, **options):
    parts = (*q.split(512, -1), *k_cache[:, :, 0].split(512, -1))
    return neve.mla_attention(*(x.contiguous() if separate else x for x in parts), scale=LATENT_SCALE, **options)
