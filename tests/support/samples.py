"""A sample call of every operator, for the contract suite."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import neve


@dataclass(frozen=True)
class Sample:
    operator: str
    draw: Callable
    """From a number of tokens to the call's tensors, on the CPU. Their shapes depend on that number alone."""
    written: tuple[str, ...] = ()
    constants: dict = field(default_factory=dict)

    def arguments(self, device, tokens=7, seed=0):
        torch.manual_seed(seed)
        return {name: tensor.to(device) for name, tensor in self.draw(tokens).items()}

    def run(self, arguments):
        """What the call returns, then what it updates."""
        returned = getattr(neve, self.operator)(**arguments, **self.constants)
        returned = () if returned is None else (returned,) if isinstance(returned, torch.Tensor) else returned
        return (*returned, *(arguments[name] for name in self.written))


def _randn(*shape):
    return torch.randn(shape).bfloat16()


def _offsets(requests, total):
    return torch.randint(total + 1, (requests + 1,), dtype=torch.int32).sort().values


def _paged_attention(tokens):
    requests = tokens and tokens // 2 + 2
    return {
        "q": _randn(tokens, 8, 128),
        "k_cache": _randn(41, 16, 2, 128),
        "v_cache": _randn(41, 16, 2, 128),
        "page_table": torch.randint(41, (requests, 30), dtype=torch.int32),
        "kv_lens": torch.randint(480, (requests,), dtype=torch.int32),
        "q_offsets": _offsets(requests, tokens),
        "sinks": torch.randn(8),
        "k_scale": torch.rand(2) + 0.5,
    }


def _attention(tokens):
    return {
        "q": _randn(tokens, 37, 8, 128),
        "k": _randn(tokens, 50, 2, 128),
        "v": _randn(tokens, 50, 2, 128),
        "mask": torch.randn(tokens, 1, 37, 50),
        "sinks": torch.randn(8),
        "alibi_slopes": torch.rand(8) / 8,
    }


def _ragged_attention(tokens):
    requests = tokens and tokens // 2 + 2
    return {
        "q": _randn(tokens, 8, 128),
        "k": _randn(900, 2, 128),
        "v": _randn(900, 2, 128),
        "q_offsets": _offsets(requests, tokens),
        "kv_offsets": _offsets(requests, 900),
        "kv_lens": torch.randint(300, (requests,), dtype=torch.int32),
    }


def _mla_attention(tokens):
    requests = tokens and tokens // 2 + 2
    return {
        "q_latent": _randn(tokens, 16, 512),
        "q_rope": _randn(tokens, 16, 64),
        "latent_cache": _randn(41, 32, 512),
        "rope_cache": _randn(41, 32, 64),
        "page_table": torch.randint(41, (requests, 10), dtype=torch.int32),
        "kv_lens": torch.randint(320, (requests,), dtype=torch.int32),
        "q_offsets": _offsets(requests, tokens),
    }


def _lightning_attention(tokens):
    return {
        "q": _randn(tokens, 3, 32),
        "k": _randn(tokens, 3, 32),
        "v": _randn(tokens, 3, 96),
        "state": torch.randn(tokens, 3, 32, 96) / 4,
        "slope": torch.rand(3),
    }


def _append_kv(tokens):
    return {
        "k_cache": _randn(41, 16, 2, 128),
        "v_cache": _randn(41, 16, 2, 64),
        "k": _randn(tokens, 2, 128),
        "v": _randn(tokens, 2, 64),
        "slots": torch.randperm(41 * 16, dtype=torch.int32)[:tokens].clone(),
        "v_scale": torch.rand(2) + 0.5,
    }


def _merge_attention(tokens):
    return {
        "out_a": _randn(tokens, 8, 128),
        "lse_a": torch.randn(tokens, 8),
        "out_b": _randn(tokens, 8, 128),
        "lse_b": torch.randn(tokens, 8),
    }


SAMPLES = [
    Sample("attention", _attention),
    Sample("ragged_attention", _ragged_attention),
    Sample("paged_attention", _paged_attention),
    Sample("mla_attention", _mla_attention, constants={"scale": 0.05}),
    Sample("lightning_attention_", _lightning_attention, written=("state",)),
    Sample("append_kv_", _append_kv, written=("k_cache", "v_cache")),
    Sample("merge_attention", _merge_attention),
]
