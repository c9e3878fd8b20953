"""Sample calls of attention, its caches and its indexer."""

import torch

from neve.check.samples import draws
from neve.check.samples.draws import Tensors, integers, randn
from neve.check.samples.sample import Sample


def paged(tokens: int) -> Tensors:
    requests = tokens and tokens // 2 + 2
    return {
        "q": randn(tokens, 8, 128),
        "k_cache": randn(41, 16, 2, 128),
        "v_cache": randn(41, 16, 2, 128),
        "page_table": torch.randint(41, (requests, 30), dtype=torch.int32),
        "kv_lens": torch.randint(480, (requests,), dtype=torch.int32),
        "q_offsets": draws.offsets(requests, tokens),
        "sinks": torch.randn(8),
        "k_scale": torch.rand(2) + 0.5,
    }


def _attention(tokens: int) -> Tensors:
    return {
        "q": randn(tokens, 37, 8, 128),
        "k": randn(tokens, 50, 2, 128),
        "v": randn(tokens, 50, 2, 128),
        "mask": torch.randn(tokens, 1, 37, 50),
        "sinks": torch.randn(8),
        "alibi_slopes": torch.rand(8) / 8,
    }


def _block_sparse_attention(tokens: int) -> Tensors:
    rows = {name: x for name, x in _attention(tokens).items() if name in "qkv"}
    return {**rows, "block_mask": torch.rand(tokens, 8, 2, 2) < 0.7}


def _ragged_attention(tokens: int) -> Tensors:
    requests = tokens and tokens // 2 + 2
    return {
        "q": randn(tokens, 8, 128),
        "k": randn(900, 2, 128),
        "v": randn(900, 2, 128),
        "q_offsets": draws.offsets(requests, tokens),
        "kv_offsets": draws.offsets(requests, 900),
        "kv_lens": torch.randint(300, (requests,), dtype=torch.int32),
    }


def _mla_attention(tokens: int) -> Tensors:
    requests = tokens and tokens // 2 + 2
    return {
        "q_latent": randn(tokens, 16, 512),
        "q_rope": randn(tokens, 16, 64),
        "latent_cache": randn(41, 32, 512),
        "rope_cache": randn(41, 32, 64),
        "page_table": torch.randint(41, (requests, 10), dtype=torch.int32),
        "kv_lens": torch.randint(320, (requests,), dtype=torch.int32),
        "q_offsets": draws.offsets(requests, tokens),
    }


def _sparse_mla_attention(tokens: int) -> Tensors:
    arguments = _mla_attention(tokens)
    rows = arguments["latent_cache"].flatten(0, 1), arguments.pop("rope_cache").flatten(0, 1)
    runs = rows[0].float().unflatten(1, (-1, 128))
    scales = runs.abs().amax(2) / 448
    parts = (runs / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales, rows[1]
    packed = torch.cat([part.view(torch.uint8) for part in parts], 1).view(41, 32, 656)
    return arguments | {"latent_cache": packed, "indices": integers(-1, 320, tokens, 96), "sinks": torch.randn(16)}


def _index_scores(tokens: int) -> Tensors:
    requests = tokens and tokens // 2 + 2
    return {
        # Sums of small integers are exact, in any order.
        "q": randn(tokens, 16, 128).round(),
        "weights": torch.randn(tokens, 16).round(),
        "key_cache": randn(41, 32, 128).round(),
        "page_table": torch.randint(41, (requests, 10), dtype=torch.int32),
        "kv_lens": torch.randint(320, (requests,), dtype=torch.int32),
        "q_offsets": draws.offsets(requests, tokens),
        "key_scales": torch.rand(41, 32),
    }


def _top_k_indices(tokens: int) -> Tensors:
    return {"scores": torch.randn(tokens, 704), "lens": torch.randint(705, (tokens,), dtype=torch.int32)}


def _append_latent(tokens: int) -> Tensors:
    return {
        "latent_cache": torch.randint(256, (41, 16, 656), dtype=torch.uint8),
        "latent": randn(tokens, 512),
        "rope": randn(tokens, 64),
        "slots": torch.randperm(41 * 16, dtype=torch.int32)[:tokens].clone(),
    }


def _merge_attention(tokens: int) -> Tensors:
    return {
        "out_a": randn(tokens, 8, 128),
        "lse_a": torch.randn(tokens, 8),
        "out_b": randn(tokens, 8, 128),
        "lse_b": torch.randn(tokens, 8),
    }


SAMPLES = [
    Sample("attention", _attention, differentiable=("q", "k", "v", "sinks")),
    Sample("attention", _block_sparse_attention, form="block mask", constants={"block_size": 32}),
    Sample("ragged_attention", _ragged_attention, differentiable=("q", "k", "v", "sinks")),
    Sample("paged_attention", paged),
    Sample("mla_attention", _mla_attention, constants={"scale": 0.05}),
    Sample("mla_attention", _sparse_mla_attention, form="sparse", constants={"scale": 0.05, "rope_cache": None}),
    Sample("index_scores", _index_scores),
    Sample("top_k_indices", _top_k_indices, constants={"k": 96}),
    Sample("append_latent_", _append_latent, written=("latent_cache",), constants={"rope_cache": None}),
    Sample("append_kv_", draws.appended_kv, written=("k_cache", "v_cache")),
    Sample("merge_attention", _merge_attention),
]
