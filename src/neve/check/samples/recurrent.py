"""Sample calls of the recurrent layers."""

import torch

from neve.check.samples import draws
from neve.check.samples.draws import Tensors, randn
from neve.check.samples.sample import Sample


def _lightning_attention(tokens: int) -> Tensors:
    return {
        "q": randn(tokens, 3, 32),
        "k": randn(tokens, 3, 32),
        "v": randn(tokens, 3, 96),
        "state": torch.randn(tokens, 3, 32, 96) / 4,
        "slope": torch.rand(3),
    }


def _requests(tokens: int) -> Tensors:
    """Token 11 is a request of its own. The one before it is short, and the one after it takes all the rest."""
    first = int(torch.randint(1, 3, ()))
    offsets = torch.tensor([first, 5, 11, 12, tokens - 1], dtype=torch.int32).clamp(0, tokens).sort().values
    return {"slots": torch.randperm(6, dtype=torch.int32)[:4].clone(), "q_offsets": offsets}


def _gated_delta_rule(tokens: int) -> Tensors:
    rows = {"q": randn(tokens, 3, 32), "k": randn(tokens, 3, 32), "v": randn(tokens, 9, 96)}
    gates = {"g": randn(tokens, 9), "beta": randn(tokens, 9), "a_log": torch.randn(9), "dt_bias": torch.randn(9)}
    return {**rows, **gates, "states": torch.randn(6, 9, 32, 96) / 4, **_requests(tokens)}


def _conv_delta_rule(tokens: int) -> Tensors:
    channels, rule = 6 * 32 + 9 * 96, _gated_delta_rule(tokens)
    convolution = {
        "conv_weight": randn(channels, 4) / 2,
        "conv_bias": randn(channels),
        "conv_states": randn(6, 3, channels),
    }
    return {"qkv": randn(tokens, channels), **convolution} | {
        name: x for name, x in rule.items() if name not in ("q", "k", "v")
    }


def _conv_delta_decoding(tokens: int) -> Tensors:
    inputs = _conv_delta_rule(tokens)
    pools = {
        "conv_states": randn(tokens + 1, 3, inputs["qkv"].shape[1]),
        "states": torch.randn(tokens + 1, 9, 32, 96) / 4,
    }
    del inputs["q_offsets"]
    return inputs | pools | {"slots": torch.randperm(tokens + 1, dtype=torch.int32)[:tokens].clone()}


def _selective_scan(tokens: int) -> Tensors:
    rows = {
        "x": randn(tokens, 9, 96) / 2,
        "dt": randn(tokens, 9),
        "b": randn(tokens, 3, 32) / 4,
        "c": randn(tokens, 3, 32) / 4,
    }
    heads = {name: torch.randn(9) for name in ("a_log", "d", "dt_bias")}
    return {**rows, **heads, "states": torch.randn(6, 9, 96, 32) / 4, **_requests(tokens)}


def _causal_conv(tokens: int) -> Tensors:
    return {
        **draws.rows(tokens),
        "weight": randn(640, 4),
        "bias": randn(640),
        "states": randn(6, 3, 640),
        **_requests(tokens),
    }


def _gated_rms_norm(tokens: int) -> Tensors:
    return {**draws.rows(tokens), "z": randn(tokens, 640), "weight": randn(128)}


SAMPLES = [
    Sample("lightning_attention_", _lightning_attention, written=("state",)),
    Sample("gated_delta_rule_", _gated_delta_rule, written=("states",)),
    Sample("conv_delta_rule_", _conv_delta_rule, written=("conv_states", "states")),
    Sample("conv_delta_rule_", _conv_delta_decoding, form="decoding", written=("conv_states", "states")),
    Sample("selective_scan_", _selective_scan, written=("states",)),
    Sample("causal_conv_", _causal_conv, written=("states",), constants={"activation": "silu"}),
    Sample("gated_rms_norm", _gated_rms_norm, constants={"group_size": 128}, vectors=("weight",), any_rank=True),
]
