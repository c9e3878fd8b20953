"""A model's step, with random weights: on neve's decoder, and on FlashInfer and cuBLAS."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import neve
from neve.bench.attention_peers import workspace
from neve.bench.decoder import PAGE_SIZE, Batch, Decoder, Layer, Matrix
from neve.bench.model_cases import ModelCase
from neve.bench.timing import Call
from neve.runtime.arrays import ceil_div

EPS, THETA = 1e-5, 5e5


@dataclass(frozen=True)
class Inputs:
    case: ModelCase
    decoder: Decoder
    batch: Batch
    caches: Tensor
    """`[layers, pages, 2, page size, KV heads, head dim]`"""
    hidden: Tensor
    """The input of a case that runs only the layers."""


# A step rewrites the same slots with the same values, so all calls can share inputs that would not fit twice.
_IN_USE: weakref.WeakValueDictionary[ModelCase, Inputs] = weakref.WeakValueDictionary()


def draw_inputs(case: ModelCase, device: str = "cuda") -> Inputs:
    inputs = _IN_USE[case] = _IN_USE.get(case) or draw_model(case, device)
    return inputs


def draw_model(case: ModelCase, device: str = "cuda") -> Inputs:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, mean: float = 0, spread: float = 1) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, spread, generator=generator)

    def matrix(*shape: int) -> Matrix:
        values = normal(*shape, spread=shape[-1] ** -0.5)
        return neve.pack_weight(neve.quantize(values, case.w.format, block=case.w.block)) if case.w.format else values

    def layer() -> Layer:
        widths = dict.fromkeys(("attention_norm", "mlp_norm"), case.hidden)
        widths |= dict.fromkeys(("q_norm", "k_norm") * case.normalizes_heads, case.head_dim)
        parts: dict[str, Any] = {name: normal(width, mean=1, spread=0.1) for name, width in widths.items()}
        parts |= {name: matrix(*shape) for name, shape in case.matrices.items()}
        return Layer(**parts, router=normal(case.experts, case.hidden, spread=0.02) if case.experts else None)

    places, pages = torch.arange(case.context, dtype=torch.int32, device=device), ceil_div(case.context, PAGE_SIZE)
    angles = places[:, None] * THETA ** (torch.arange(0, case.head_dim, 2, device=device) / -case.head_dim)
    decoder = Decoder(
        embedding=normal(case.vocabulary, case.hidden),
        layers=[layer() for _ in range(case.layers)],
        norm=normal(case.hidden, mean=1, spread=0.1),
        head=normal(case.vocabulary, case.hidden, spread=case.hidden**-0.5),
        cos=angles.cos(),
        sin=angles.sin(),
        kv_heads=case.kv_heads,
        eps=EPS,
        top_k=case.top_k,
    )
    shuffled = torch.randperm(case.requests * pages, generator=generator, device=device, dtype=torch.int32)
    page_table, positions = shuffled.view(case.requests, pages), places[-case.queries :]
    q_offsets = case.queries * torch.arange(case.requests + 1, dtype=torch.int32, device=device)
    batch = Batch(
        tokens=torch.randint(case.vocabulary or 1, [case.requests * case.queries], generator=generator, device=device),
        positions=positions.repeat(case.requests),
        slots=(page_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE).flatten(),
        kv_lens=places.new_full((case.requests,), case.context),
        page_table=page_table,
        q_offsets=None if case.queries == 1 else q_offsets,
    )
    caches = normal(case.layers, len(shuffled), 2, PAGE_SIZE, case.kv_heads, case.head_dim)
    return Inputs(case, decoder, batch, caches, normal(len(batch.tokens), case.hidden))


def neve_call(inputs: Inputs) -> Call:
    decoder, cache = inputs.decoder, inputs.caches.transpose(1, 2)
    if inputs.case.vocabulary:
        return lambda: decoder(inputs.batch, cache)
    return lambda: decoder.run_layers(inputs.hidden.clone(), inputs.batch, cache)


def flashinfer_call(inputs: Inputs, *, backend: str) -> Call:
    """`backend` is "paged" for a prompt, and for decoding "cuda", "tc" or "xqa". Plans are left out of the time."""
    import flashinfer

    case, decoder, batch, table, scratch = (
        inputs.case,
        inputs.decoder,
        inputs.batch,
        inputs.batch.page_table,
        workspace(),
    )
    requests = torch.arange(len(batch.tokens), dtype=torch.int32, device=table.device) // case.queries
    cos_sin = torch.cat([decoder.cos, decoder.sin], -1)
    offsets = table.shape[1] * torch.arange(len(table) + 1, dtype=torch.int32, device=table.device)
    last_page_lens, pages = (batch.kv_lens - 1) % PAGE_SIZE + 1, table.flatten()
    plan = offsets, pages, last_page_lens, case.heads, case.kv_heads, case.head_dim, PAGE_SIZE
    run: Any
    if backend == "xqa":
        lengths = table, batch.kv_lens, case.context, case.head_dim**-0.5

        def run(q: Tensor, cache: Tensor) -> Any:
            return flashinfer.decode.xqa_batch_decode_with_kv_cache(q.contiguous(), cache, scratch, *lengths)
    elif backend == "paged":
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch)
        wrapper.plan(batch.q_offsets, *plan, causal=True, q_data_type=torch.bfloat16)
        run = wrapper.run
    else:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scratch, use_tensor_cores=backend == "tc")
        wrapper.plan(*plan, q_data_type=torch.bfloat16)
        run = wrapper.run

    def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        flashinfer.fused_add_rmsnorm(x, residual, weight, EPS)
        return x

    def attend(x: Tensor, cache: Tensor) -> Any:
        q, k, v = x.view(len(x), -1, case.head_dim).split([case.heads, case.kv_heads, case.kv_heads], 1)
        rows = q.flatten(1), k.flatten(1)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(batch.positions, *rows, case.head_dim, cos_sin)
        flashinfer.append_paged_kv_cache(k, v, requests, batch.positions, cache, pages, offsets, last_page_lens)
        return run(q, cache).flatten(1)

    def step() -> Tensor:
        residual = x = decoder.embedding[batch.tokens]
        layer: Any
        for layer, cache in zip(decoder.layers, inputs.caches, strict=True):
            weight = layer.attention_norm
            x = flashinfer.rmsnorm(x, weight, EPS) if x is residual else add_norm(x, residual, weight)
            x = add_norm(F.linear(attend(F.linear(x, layer.qkv), cache), layer.output), residual, layer.mlp_norm)
            x = F.linear(flashinfer.silu_and_mul(F.linear(x, layer.gate_up)), layer.down)
        last = slice(case.queries - 1, None, case.queries)
        return F.linear(add_norm(x[last], residual[last], decoder.norm), decoder.head)

    return step
