"""A Llama's step from tokens to logits, with random weights: on neve, and on FlashInfer and cuBLAS."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import neve
from neve.bench.attention_peers import workspace
from neve.bench.model_cases import ModelCase
from neve.bench.timing import Call
from neve.runtime.arrays import ceil_div

PAGE_SIZE = 16
EPS, THETA = 1e-5, 5e5


@dataclass(frozen=True)
class Inputs:
    case: ModelCase
    embedding: Tensor
    layers: list[dict[str, Tensor]]
    norm: Tensor
    head: Tensor
    cos_sin: Tensor
    caches: Tensor
    """`[layers, pages, 2, page size, KV heads, head dim]`"""
    tokens: Tensor
    positions: Tensor
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor


# A step rewrites the same slots with the same values, so all calls can share inputs that would not fit twice.
_IN_USE: weakref.WeakValueDictionary[ModelCase, Inputs] = weakref.WeakValueDictionary()


def draw_inputs(case: ModelCase, device: str = "cuda") -> Inputs:
    if (inputs := _IN_USE.get(case)) is not None:
        return inputs
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, mean: float = 0, spread: float = 1) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, spread, generator=generator)

    def layer() -> dict[str, Tensor]:
        norms = {name: normal(case.hidden, mean=1, spread=0.1) for name in ("attention_norm", "mlp_norm")}
        return norms | {name: normal(n, k, spread=k**-0.5) for name, (n, k) in case.matrices.items()}

    places, pages = torch.arange(case.context, dtype=torch.int32, device=device), ceil_div(case.context, PAGE_SIZE)
    angles = places[:, None] * THETA ** (torch.arange(0, case.head_dim, 2, device=device) / -case.head_dim)
    shuffled = torch.randperm(case.requests * pages, generator=generator, device=device, dtype=torch.int32)
    inputs = _IN_USE[case] = Inputs(
        case,
        embedding=normal(case.vocabulary, case.hidden),
        layers=[layer() for _ in range(case.layers)],
        norm=normal(case.hidden, mean=1, spread=0.1),
        head=normal(case.vocabulary, case.hidden, spread=case.hidden**-0.5),
        cos_sin=torch.cat([angles.cos(), angles.sin()], -1),
        caches=normal(case.layers, len(shuffled), 2, PAGE_SIZE, case.kv_heads, case.head_dim),
        tokens=torch.randint(case.vocabulary, (case.requests * case.queries,), generator=generator, device=device),
        positions=places[-case.queries :].repeat(case.requests),
        page_table=shuffled.view(case.requests, pages),
        kv_lens=places.new_full((case.requests,), case.context),
        q_offsets=case.queries * torch.arange(case.requests + 1, dtype=torch.int32, device=device),
    )
    return inputs


class _Operators(NamedTuple):
    norm: Callable[[Tensor, Tensor], Tensor]
    add_norm: Callable[[Tensor, Tensor, Tensor], Tensor]
    linear: Callable[[Tensor, Tensor], Tensor]
    attend: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """Rotates q and k, appends k and v to the cache, and attends."""
    activate: Callable[[Tensor], Tensor]


def _step(inputs: Inputs, operators: _Operators) -> Tensor:
    case, (norm, add_norm, linear, attend, activate) = inputs.case, operators
    residual = x = inputs.embedding[inputs.tokens]
    for layer, cache in zip(inputs.layers, inputs.caches, strict=True):
        x = norm(x, layer["attention_norm"]) if x is residual else add_norm(x, residual, layer["attention_norm"])
        heads = linear(x, layer["qkv"]).view(len(x), -1, case.head_dim)
        q, k, v = heads.split([case.heads, case.kv_heads, case.kv_heads], 1)
        x = add_norm(linear(attend(q, k, v, cache).flatten(1), layer["output"]), residual, layer["mlp_norm"])
        x = linear(activate(linear(x, layer["gate_up"])), layer["down"])
    last = slice(case.queries - 1, None, case.queries)
    return linear(add_norm(x[last], residual[last], inputs.norm), inputs.head)


def _requests(inputs: Inputs) -> Tensor:
    return torch.arange(len(inputs.tokens), dtype=torch.int32, device=inputs.tokens.device) // inputs.case.queries


def neve_call(inputs: Inputs) -> Call:
    positions, (cos, sin) = inputs.positions, inputs.cos_sin.chunk(2, -1)
    slots = inputs.page_table[_requests(inputs), positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    q_offsets = None if inputs.case.queries == 1 else inputs.q_offsets

    def attend(q: Tensor, k: Tensor, v: Tensor, cache: Tensor) -> Tensor:
        neve.rope_append_kv_(q, k, v, cos, sin, positions, cache[:, 0], cache[:, 1], slots)
        return neve.paged_attention(q, cache[:, 0], cache[:, 1], inputs.page_table, inputs.kv_lens, q_offsets=q_offsets)

    operators = _Operators(
        lambda x, weight: neve.rms_norm(x, weight, eps=EPS),
        lambda x, residual, weight: neve.add_rms_norm_(x, residual, weight, eps=EPS, out=x),
        neve.linear,
        attend,
        lambda x: neve.activation(x, "silu", gated=True),
    )
    return lambda: _step(inputs, operators)


def flashinfer_call(inputs: Inputs, *, backend: str) -> Call:
    """`backend` is "paged" for a prompt, and for decoding "cuda", "tc" or "xqa". Plans are left out of the time."""
    import flashinfer

    case, requests, table, scratch = inputs.case, _requests(inputs), inputs.page_table, workspace()
    offsets = table.shape[1] * torch.arange(len(table) + 1, dtype=torch.int32, device=table.device)
    last_page_lens, pages = (inputs.kv_lens - 1) % PAGE_SIZE + 1, table.flatten()
    plan = offsets, pages, last_page_lens, case.heads, case.kv_heads, case.head_dim, PAGE_SIZE
    run: Any
    if backend == "xqa":
        lengths = table, inputs.kv_lens, case.context, case.head_dim**-0.5

        def run(q: Tensor, cache: Tensor) -> Any:
            return flashinfer.decode.xqa_batch_decode_with_kv_cache(q.contiguous(), cache, scratch, *lengths)
    elif backend == "paged":
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch)
        wrapper.plan(inputs.q_offsets, *plan, causal=True, q_data_type=torch.bfloat16)
        run = wrapper.run
    else:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scratch, use_tensor_cores=backend == "tc")
        wrapper.plan(*plan, q_data_type=torch.bfloat16)
        run = wrapper.run

    def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        flashinfer.fused_add_rmsnorm(x, residual, weight, EPS)
        return x

    def attend(q: Tensor, k: Tensor, v: Tensor, cache: Tensor) -> Any:
        rows = q.flatten(1), k.flatten(1)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(inputs.positions, *rows, case.head_dim, inputs.cos_sin)
        flashinfer.append_paged_kv_cache(k, v, requests, inputs.positions, cache, pages, offsets, last_page_lens)
        return run(q, cache)

    def norm(x: Tensor, weight: Tensor) -> Any:
        return flashinfer.rmsnorm(x, weight, EPS)

    operators = _Operators(norm, add_norm, F.linear, attend, flashinfer.silu_and_mul)
    return lambda: _step(inputs, operators)
