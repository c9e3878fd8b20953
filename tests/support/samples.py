"""A sample call of every operator, for the contract suite."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import neve
from tests.support.latent import packed_latents


@dataclass(frozen=True)
class Sample:
    operator: str
    draw: Callable
    """From a number of tokens to the call's tensors, on the CPU. Their shapes depend on that number alone."""
    written: tuple[str, ...] = ()
    constants: dict = field(default_factory=dict)
    vectors: tuple[str, ...] = ()
    """One-dimensional tensors that are a row, and so must be contiguous."""
    differentiable: tuple[str, ...] = ()
    any_rank: bool = False
    """Whether the first tensor may have more dimensions, whatever the others have."""
    call: Callable | None = None
    """In place of the operator, where that does not take the tensors themselves."""

    def arguments(self, device, tokens=7, seed=0):
        torch.manual_seed(seed)
        return {name: tensor.to(device) for name, tensor in self.draw(tokens).items()}

    @property
    def takes_out(self):
        """Whether its first result can be written to a tensor that the caller gives."""
        parameters = inspect.signature(self.call or getattr(neve, self.operator)).parameters
        return (
            "out" in parameters and str(parameters["out"].annotation).startswith("torch.Tensor") and not self.quantizes
        )

    @property
    def quantizes(self):
        return "quant" in self.constants

    def run(self, arguments):
        """What the call returns, then what it updates."""
        returned = (self.call or getattr(neve, self.operator))(**arguments, **self.constants)
        if isinstance(returned, neve.Quantized):
            returned = returned.data, returned.scale
        returned = () if returned is None else (returned,) if isinstance(returned, torch.Tensor) else returned
        return (*returned, *(arguments[name] for name in self.written))


def is_index(tensor):
    return tensor.dtype in (torch.int32, torch.int64)


def randn(*shape):
    return torch.randn(shape).bfloat16()


def _offsets(requests, total):
    return torch.randint(total + 1, (requests + 1,), dtype=torch.int32).sort().values


def _paged_attention(tokens):
    requests = tokens and tokens // 2 + 2
    return {
        "q": randn(tokens, 8, 128),
        "k_cache": randn(41, 16, 2, 128),
        "v_cache": randn(41, 16, 2, 128),
        "page_table": torch.randint(41, (requests, 30), dtype=torch.int32),
        "kv_lens": torch.randint(480, (requests,), dtype=torch.int32),
        "q_offsets": _offsets(requests, tokens),
        "sinks": torch.randn(8),
        "k_scale": torch.rand(2) + 0.5,
    }


def _attention(tokens):
    return {
        "q": randn(tokens, 37, 8, 128),
        "k": randn(tokens, 50, 2, 128),
        "v": randn(tokens, 50, 2, 128),
        "mask": torch.randn(tokens, 1, 37, 50),
        "sinks": torch.randn(8),
        "alibi_slopes": torch.rand(8) / 8,
    }


def _block_sparse_attention(tokens):
    rows = {name: x for name, x in _attention(tokens).items() if name in "qkv"}
    return {**rows, "block_mask": torch.rand(tokens, 8, 2, 2) < 0.7}


def _ragged_attention(tokens):
    requests = tokens and tokens // 2 + 2
    return {
        "q": randn(tokens, 8, 128),
        "k": randn(900, 2, 128),
        "v": randn(900, 2, 128),
        "q_offsets": _offsets(requests, tokens),
        "kv_offsets": _offsets(requests, 900),
        "kv_lens": torch.randint(300, (requests,), dtype=torch.int32),
    }


def _mla_attention(tokens):
    requests = tokens and tokens // 2 + 2
    return {
        "q_latent": randn(tokens, 16, 512),
        "q_rope": randn(tokens, 16, 64),
        "latent_cache": randn(41, 32, 512),
        "rope_cache": randn(41, 32, 64),
        "page_table": torch.randint(41, (requests, 10), dtype=torch.int32),
        "kv_lens": torch.randint(320, (requests,), dtype=torch.int32),
        "q_offsets": _offsets(requests, tokens),
    }


def _sparse_mla_attention(tokens):
    arguments = _mla_attention(tokens)
    rows = arguments["latent_cache"].flatten(0, 1), arguments.pop("rope_cache").flatten(0, 1)
    packed = packed_latents(*rows).view(41, 32, 656)
    return arguments | {"latent_cache": packed, "indices": integers(-1, 320, tokens, 96), "sinks": torch.randn(16)}


def _index_scores(tokens):
    requests = tokens and tokens // 2 + 2
    return {
        # Sums of small integers are exact, in any order.
        "q": randn(tokens, 16, 128).round(),
        "weights": torch.randn(tokens, 16).round(),
        "key_cache": randn(41, 32, 128).round(),
        "page_table": torch.randint(41, (requests, 10), dtype=torch.int32),
        "kv_lens": torch.randint(320, (requests,), dtype=torch.int32),
        "q_offsets": _offsets(requests, tokens),
        "key_scales": torch.rand(41, 32),
    }


def _top_k_indices(tokens):
    return {"scores": torch.randn(tokens, 704), "lens": torch.randint(705, (tokens,), dtype=torch.int32)}


def _append_latent(tokens):
    return {
        "latent_cache": torch.randint(256, (41, 16, 656), dtype=torch.uint8),
        "latent": randn(tokens, 512),
        "rope": randn(tokens, 64),
        "slots": torch.randperm(41 * 16, dtype=torch.int32)[:tokens].clone(),
    }


def _lightning_attention(tokens):
    return {
        "q": randn(tokens, 3, 32),
        "k": randn(tokens, 3, 32),
        "v": randn(tokens, 3, 96),
        "state": torch.randn(tokens, 3, 32, 96) / 4,
        "slope": torch.rand(3),
    }


def _requests(tokens):
    """Token 11 is a request of its own. The one before it is short, and the one after it takes all the rest."""
    first = int(torch.randint(1, 3, ()))
    offsets = torch.tensor([first, 5, 11, 12, tokens - 1], dtype=torch.int32).clamp(0, tokens).sort().values
    return {"slots": torch.randperm(6, dtype=torch.int32)[:4].clone(), "q_offsets": offsets}


def _gated_delta_rule(tokens):
    rows = {"q": randn(tokens, 3, 32), "k": randn(tokens, 3, 32), "v": randn(tokens, 9, 96)}
    gates = {"g": randn(tokens, 9), "beta": randn(tokens, 9), "a_log": torch.randn(9), "dt_bias": torch.randn(9)}
    return {**rows, **gates, "states": torch.randn(6, 9, 32, 96) / 4, **_requests(tokens)}


def _conv_delta_rule(tokens):
    channels, rule = 6 * 32 + 9 * 96, _gated_delta_rule(tokens)
    convolution = {
        "conv_weight": randn(channels, 4) / 2,
        "conv_bias": randn(channels),
        "conv_states": randn(6, 3, channels),
    }
    return {"qkv": randn(tokens, channels), **convolution} | {
        name: x for name, x in rule.items() if name not in ("q", "k", "v")
    }


def _conv_delta_decoding(tokens):
    inputs = _conv_delta_rule(tokens)
    pools = {
        "conv_states": randn(tokens + 1, 3, inputs["qkv"].shape[1]),
        "states": torch.randn(tokens + 1, 9, 32, 96) / 4,
    }
    del inputs["q_offsets"]
    return inputs | pools | {"slots": torch.randperm(tokens + 1, dtype=torch.int32)[:tokens].clone()}


def _selective_scan(tokens):
    rows = {
        "x": randn(tokens, 9, 96) / 2,
        "dt": randn(tokens, 9),
        "b": randn(tokens, 3, 32) / 4,
        "c": randn(tokens, 3, 32) / 4,
    }
    heads = {name: torch.randn(9) for name in ("a_log", "d", "dt_bias")}
    return {**rows, **heads, "states": torch.randn(6, 9, 96, 32) / 4, **_requests(tokens)}


def _causal_conv(tokens):
    return {
        **_rows(tokens),
        "weight": randn(640, 4),
        "bias": randn(640),
        "states": randn(6, 3, 640),
        **_requests(tokens),
    }


def _gated_rms_norm(tokens):
    return {**_rows(tokens), "z": randn(tokens, 640), "weight": randn(128)}


def _append_kv(tokens):
    return {
        "k_cache": randn(41, 16, 2, 128),
        "v_cache": randn(41, 16, 2, 64),
        "k": randn(tokens, 2, 128),
        "v": randn(tokens, 2, 64),
        "slots": torch.randperm(41 * 16, dtype=torch.int32)[:tokens].clone(),
        "v_scale": torch.rand(2) + 0.5,
    }


def _merge_attention(tokens):
    return {
        "out_a": randn(tokens, 8, 128),
        "lse_a": torch.randn(tokens, 8),
        "out_b": randn(tokens, 8, 128),
        "lse_b": torch.randn(tokens, 8),
    }


def _rows(tokens):
    return {"x": randn(tokens, 640)}


def _rms_norm(tokens):
    return {**_rows(tokens), "weight": randn(640)}


def _add_rms_norm(tokens):
    return {**_rms_norm(tokens), **{name: randn(tokens, 640) for name in ("residual", "gate", "scale", "shift")}}


def _layer_norm(tokens):
    return {**_rms_norm(tokens), "bias": randn(640)}


def _add_layer_norm(tokens):
    return {**_add_rms_norm(tokens), "bias": randn(640)}


def _rms_norm_rope(tokens):
    return {**_rms_norm(tokens), "cos": torch.rand(tokens, 5, 64), "sin": torch.rand(tokens, 5, 64)}


def _rope(tokens):
    return {
        "q": randn(tokens, 9, 128),
        "k": randn(tokens, 3, 128),
        "cos": torch.rand(50, 32),
        "sin": torch.rand(50, 32),
        "positions": torch.randint(50, (tokens,), dtype=torch.int32),
    }


def _rope_append_kv(tokens):
    return {**_rope(tokens), **_append_kv(tokens), "q_weight": randn(128), "k_weight": randn(128)}


def _dequantize(tokens):
    return {"data": randn(tokens, 640).to(torch.float8_e4m3fn), "scale": torch.rand(tokens, 5)}


def _dequantize_blocks(data, scale):
    return neve.dequantize(neve.Quantized(data, scale, format="fp8", block=(1, 128)))


def _pack_int4(x):
    packed = neve.pack_weight(neve.quantize(x, "int4", block=(1, 128)))
    return packed.data, packed.scale.mT


def _linear(tokens):
    return {"x": randn(tokens, 640), "w": randn(200, 640) / 32, "bias": torch.randn(200)}


def _norm_linear(tokens):
    return {**_linear(tokens), "norm_weight": randn(640)}


def _add_linear(tokens):
    return {"residual": randn(tokens, 200) / 4, **_linear(tokens)}


def _project_qkv(tokens):
    rotation = {name: x for name, x in _rope(tokens).items() if name not in ("q", "k")}
    caches = {name: randn(41, 16, 2, 128) for name in ("k_cache", "v_cache")}
    projection = {"x": randn(tokens, 320), "norm_weight": randn(320), "w": randn(896, 320) / 32}
    return {**projection, **rotation, **caches, "slots": _append_kv(tokens)["slots"], "v_scale": torch.rand(2) + 0.5}


def _linear_fp8(tokens):
    codes = {name: randn(rows, 640).round().to(torch.float8_e4m3fn) for name, rows in (("x", tokens), ("w", 200))}
    return {**codes, "scale": torch.rand(tokens, 5) / 4, "bias": randn(200)}


def _multiply_fp8(x, w, scale, bias):
    quarters = torch.full((2, 5), 0.25, device=getattr(w, "device", None))
    weight = neve.Quantized(w, quarters, format="fp8", block=(128, 128))
    return neve.linear(neve.Quantized(x, scale, format="fp8", block=(1, 128)), weight, bias=bias)


def _grouped_linear(tokens):
    return {
        "x": randn(tokens, 320),
        "w": randn(5, 200, 320) / 16,
        "offsets": _offsets(9, tokens),
        "lens": integers(0, tokens + 1, 9),
        "weight_ids": integers(0, 5, 9),
        "bias": randn(5, 200),
    }


def _lora(tokens):
    weights = {"a": randn(5, 16, 320) / 16, "b": randn(5, 200, 16) / 4}
    return {"y": randn(tokens, 200), "x": randn(tokens, 320), **weights, "adapter_ids": integers(-1, 5, tokens)}


def _moe_route(tokens):
    return {"logits": torch.randn(tokens, 48), "bias": torch.randn(48) / 64}


def _moe_sort(tokens):
    return {"ids": integers(0, 12, tokens, 3), "expert_map": integers(-1, 9, 12)}


def _sort_and_offsets(ids, expert_map):
    """Each place of the order with the offsets, as the suite expects a row for each token."""
    order, offsets = neve.moe_sort(ids, 9, expert_map=expert_map)
    return torch.cat([order[:, None], offsets.expand(len(order), -1)], 1)


def _moe(tokens):
    return {
        "x": randn(tokens, 320),
        "w_up": randn(9, 144, 320) / 16,
        "w_down": randn(9, 320, 72) / 16,
        "weights": torch.rand(tokens, 3) / 2,
        **_moe_sort(tokens),
        "up_bias": randn(9, 144),
        "down_bias": randn(9, 320),
    }


def _moe_with_addends(tokens):
    arguments = {name: x for name, x in _moe(tokens).items() if name != "expert_map"}
    arguments |= {
        "w_up": randn(170, 64, 320) / 32,
        "w_down": randn(170, 320, 64) / 16,
        "ids": integers(0, 170, tokens, 3),
    }
    arguments |= {"up_bias": randn(170, 64) / 4, "down_bias": randn(170, 320)}
    return {**arguments, "shared": randn(tokens, 320), "shared_gate": randn(tokens), "residual": randn(tokens, 320)}


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


def _filters(tokens):
    return {
        "temperature": torch.rand(tokens) + 0.3,
        "top_k": integers(-40, 40, tokens),
        "top_p": torch.rand(tokens) + 0.3,
        "min_p": torch.rand(tokens) / 10 - 0.05,
    }


def _sampling_probs(tokens):
    return {"logits": 3 * randn(tokens, 704), **_filters(tokens)}


def _sample(tokens):
    return {**_sampling_probs(tokens), "seed": integers(0, 10**6, tokens), "position": integers(0, 99, tokens)}


def _penalize(tokens):
    history = {
        "tokens": integers(0, 704, tokens, 90),
        "lens": integers(0, 91, tokens),
        "prompt_lens": integers(0, 91, tokens),
    }
    settings = {name: torch.rand(tokens) + 0.5 for name in ("repetition", "frequency", "presence")}
    sparse = {"bias_tokens": integers(0, 704, tokens, 5), "bias": randn(tokens, 5)}
    return {"logits": randn(tokens, 704), **history, **settings, **sparse}


def _top_logprobs(tokens):
    return {"logits": 3 * randn(tokens, 704), "tokens": integers(0, 704, tokens)}


def _parents(tokens):
    return (torch.rand(tokens, 5) * torch.arange(5)).int()


def _build_draft_tree(tokens):
    return {"parents": _parents(tokens), "kv_lens": integers(5, 99, tokens)}


def _verify_draft(tokens):
    logits = 3 * randn(tokens, 5, 144)
    logits[..., :3] += 8
    return {
        **_sample(tokens),
        "logits": logits,
        "draft_tokens": integers(0, 3, tokens, 5),
        "parents": _parents(tokens),
        "draft_probs": (logits + torch.randn(logits.shape)).softmax(-1),
    }


SAMPLES = [
    Sample("attention", _attention, differentiable=("q", "k", "v", "sinks")),
    Sample("attention", _block_sparse_attention, constants={"block_size": 32}),
    Sample("ragged_attention", _ragged_attention, differentiable=("q", "k", "v", "sinks")),
    Sample("paged_attention", _paged_attention),
    Sample("mla_attention", _mla_attention, constants={"scale": 0.05}),
    Sample("mla_attention", _sparse_mla_attention, constants={"scale": 0.05, "rope_cache": None}),
    Sample("index_scores", _index_scores),
    Sample("top_k_indices", _top_k_indices, constants={"k": 96}),
    Sample("append_latent_", _append_latent, written=("latent_cache",), constants={"rope_cache": None}),
    Sample("lightning_attention_", _lightning_attention, written=("state",)),
    Sample("gated_delta_rule_", _gated_delta_rule, written=("states",)),
    Sample("conv_delta_rule_", _conv_delta_rule, written=("conv_states", "states")),
    Sample("conv_delta_rule_", _conv_delta_decoding, written=("conv_states", "states")),
    Sample("selective_scan_", _selective_scan, written=("states",)),
    Sample("causal_conv_", _causal_conv, written=("states",), constants={"activation": "silu"}),
    Sample("gated_rms_norm", _gated_rms_norm, constants={"group_size": 128}, vectors=("weight",), any_rank=True),
    Sample("append_kv_", _append_kv, written=("k_cache", "v_cache")),
    Sample("merge_attention", _merge_attention),
    Sample("rms_norm", _rms_norm, vectors=("weight",), any_rank=True),
    Sample("add_rms_norm_", _add_rms_norm, written=("residual",), vectors=("weight",)),
    Sample("layer_norm", _layer_norm, vectors=("weight", "bias"), any_rank=True),
    Sample("add_layer_norm_", _add_layer_norm, written=("residual",), vectors=("weight", "bias")),
    Sample("rms_norm_rope", _rms_norm_rope, vectors=("weight",)),
    Sample(
        "activation",
        _rows,
        constants={"kind": "silu", "gated": True, "quant": "fp8", "quant_block": (1, -1)},
        any_rank=True,
    ),
    Sample("rope_", _rope, written=("q", "k")),
    Sample("rope_append_kv_", _rope_append_kv, ("q", "k", "k_cache", "v_cache"), vectors=("q_weight", "k_weight")),
    Sample("quantize", _rows, constants={"format": "fp8", "block": (1, 128)}, any_rank=True),
    Sample("dequantize", _dequantize, call=_dequantize_blocks),
    Sample("pack_weight", _rows, any_rank=True, call=_pack_int4),
    Sample("linear", _linear, any_rank=True),
    Sample("linear", _linear_fp8, call=_multiply_fp8),
    Sample("norm_linear", _norm_linear, constants={"activation": "silu"}, vectors=("norm_weight",), any_rank=True),
    Sample("add_linear_", _add_linear, written=("residual",), any_rank=True),
    Sample("project_qkv_", _project_qkv, written=("k_cache", "v_cache"), vectors=("norm_weight",)),
    Sample("grouped_linear", _grouped_linear),
    Sample("lora_", _lora, written=("y",)),
    Sample("moe_route", _moe_route, constants={"top_k": 4, "groups": 6, "top_groups": 3}),
    Sample("moe_sort", _moe_sort, call=_sort_and_offsets),
    Sample("moe", _moe),
    Sample("moe", _moe_with_addends, constants={"gated": False, "activation": "relu2"}),
    Sample("penalize_", _penalize, written=("logits",)),
    Sample("top_logprobs", _top_logprobs, constants={"n": 6}),
    Sample("sample", _sample),
    Sample("sampling_probs", _sampling_probs),
    Sample("build_draft_tree", _build_draft_tree),
    Sample("verify_draft", _verify_draft),
]
