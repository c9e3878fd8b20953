"""The peers' grouped products and layers of experts, on the same inputs as neve's."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from neve.bench import gemm_peers, humming_layers, vllm_kernels
from neve.bench.moe import GPT_OSS_LIMIT, Inputs, even_offsets
from neve.bench.moe_cases import MoeCase
from neve.bench.timing import Call, compiled_for
from neve.runtime.arrays import ceil_div

_FP8_BLOCK = 128


def _adapters(y: Tensor, x: Tensor, first: Tensor, second: Tensor, ids: Tensor) -> Tensor:
    adapters, order = ids.sort()
    ends = torch.searchsorted(
        adapters, torch.arange(len(first), dtype=ids.dtype, device=x.device), right=True, out_int32=True
    )
    results = torch._grouped_mm(torch._grouped_mm(x[order], first.mT, ends), second.mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return y.add_(results[places])


def torch_grouped(inputs: Inputs) -> Call:
    """A grouped product in bfloat16, or adapters made of two and compiled."""
    case, x, matrices = inputs.case, inputs.x, inputs.matrices
    if case.operator == "grouped_linear":
        ends = even_offsets(case)[1:]
        return lambda: torch._grouped_mm(x, matrices[0].mT, ends)
    compiled, y, ids = compiled_for(case.name, _adapters), torch.zeros_like(x), inputs.ids[:, 0]
    return lambda: compiled(y, x, *matrices, ids)


def deepgemm_grouped(inputs: Inputs) -> Call:
    case, x, w = inputs.case, inputs.x, inputs.matrices[0]
    groups = torch.arange(case.tokens, dtype=torch.int32, device=x.device) // (case.tokens // case.experts)
    out, launch = gemm_peers.result_of(x, w), gemm_peers.deep_gemm().m_grouped_fp8_gemm_nt_contiguous
    return gemm_peers.writing(out, launch, (x.data, x.scale), (w.data, w.scale), out, groups)


def _sorted_into_tiles(ids: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """vLLM's sort: the choices in their experts' order and padded to tiles, each tile's expert, and the length."""
    room = ids.numel() + min(experts, ids.numel()) * (height - 1)
    tables = ids.new_empty(room), ids.new_empty(ceil_div(room, height)), ids.new_empty(1)
    vllm_kernels.operators("_moe_C").moe_align_block_size(ids, experts, height, *tables, None)
    return tables


def _sigmoid(of: str) -> str:
    """In C++, for Humming to compile into the kernel that prepares a product's input."""
    by_power_of_two = '[](float z) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(z)); return __fdividef(1.f, 1.f + z); }'
    return f"{by_power_of_two}(-1.442695f * {of})"


_GATE, _UP = f"fminf(a, {GPT_OSS_LIMIT}f)", f"fminf(fmaxf(b, -{GPT_OSS_LIMIT}f), {GPT_OSS_LIMIT}f)"
_SILU = {"activation_type": "binary_split", "activation_impl": f"a * b * {_sigmoid('a')}"}
_GPT_OSS = {
    "activation_type": "binary_interleaved",
    "activation_impl": f"{_GATE} * ({_UP} + 1.f) * {_sigmoid(f'1.702f * {_GATE}')}",
}
_humming_layer = functools.lru_cache(maxsize=2)(humming_layers.layer_of)


def humming(inputs: Inputs) -> Call:
    """Its two products, between vLLM's sort and its sum."""
    from humming.forward import may_process_input
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    case, rows = inputs.case, inputs.ids.numel()
    x_block = _FP8_BLOCK if case.w.format == "fp8" else case.x.block and case.x.block[1]
    layers = [_humming_layer(w, bias, x_block) for w, bias in zip(inputs.matrices, inputs.biases, strict=True)]
    tunings = [humming_layers.tuning(layer, rows, "indexed") for layer in layers]
    stages = list(zip(layers, tunings, (case.top_k, 1), ({}, _GPT_OSS if case.gpt_oss else _SILU), strict=True))

    def call() -> Tensor:
        x, sort = inputs.x, functools.cache(functools.partial(_sorted_into_tiles, inputs.ids, case.experts))
        for layer, (tuning, height), top_k, activation in stages:
            order, experts, length = sort(height)
            x, of_blocks, of_tokens = may_process_input(layer.humming_config, x, **activation)
            x = layer(
                x, outputs=inputs.x.new_empty(rows, layer.shape_n), top_k=top_k, valid_shape_m=rows,
                input_scale=of_tokens if of_blocks is None else of_blocks, sorted_ids=order, expert_ids=experts,
                num_tokens_padded=length, compute_config='{"gemm_type": "indexed"}', tuning_config=tuning,
            )  # fmt: skip
        result: Tensor = moe_fused_mul_sum(x.unflatten(0, inputs.ids.shape), inputs.weights)
        return result

    return call


def _triton_tiles(case: MoeCase, tuned_for: str | None) -> Any:
    """vLLM's table for that card, or else its default."""
    from vllm.model_executor.layers.fused_moe.fused_moe import get_default_config

    dtype, block = ("fp8_w8a8", [_FP8_BLOCK] * 2) if case.w.format else (None, None)
    if tuned_for is None:
        return get_default_config(case.tokens, case.experts, case.width, case.hidden, case.top_k, dtype, block)
    kind = f",dtype={dtype},block_shape=[{_FP8_BLOCK},{_FP8_BLOCK}]" if dtype else ""
    name = f"E={case.experts},N={case.width},device_name={tuned_for}{kind}.json"
    table = json.loads((vllm_kernels.folder() / "model_executor/layers/fused_moe/configs" / name).read_bytes())
    return table[min(filter(str.isdigit, table), key=lambda tokens: abs(int(tokens) - case.tokens))]


def triton(inputs: Inputs, *, tuned_for: str | None) -> Call:
    """vLLM's own layer, in bfloat16 or with FP8 in blocks, where one kernel activates and quantises."""
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

    case, ids, kernels = inputs.case, inputs.ids, vllm_kernels.operators("_C")
    tiles, in_fp8 = _triton_tiles(case, tuned_for), case.w.format is not None

    def room_for(rows: int, width: int) -> tuple[Tensor, Tensor | None]:
        if not in_fp8:
            return inputs.x.new_empty(rows, width), None
        codes = inputs.x.new_empty(rows, width, dtype=torch.float8_e4m3fn)
        return codes, inputs.x.new_empty(rows, width // _FP8_BLOCK, dtype=torch.float32)

    def product(x: Tensor, scales: Tensor | None, w: Any, tables: Any, is_down: bool) -> Tensor:
        out: Tensor = inputs.x.new_empty(*ids.shape, w.shape[1])
        invoke_fused_moe_triton_kernel(
            x, w.data, out, scales, w.scale if in_fp8 else None, inputs.weights if is_down else None, *tables, is_down,
            1 if is_down else case.top_k, tiles, tl.bfloat16, in_fp8, False, False, False, False,
            [_FP8_BLOCK] * 2 if in_fp8 else None,
        )  # fmt: skip
        return out

    def call() -> Tensor:
        tables: Any
        if 4 * ids.numel() <= case.experts:  # Then vLLM gives each choice a tile, and does not sort.
            tables = None, ids.flatten(), ids.new_full((1,), ids.numel() * tiles["BLOCK_SIZE_M"])
        else:
            tables = _sorted_into_tiles(ids, case.experts, tiles["BLOCK_SIZE_M"])
        x, scales = room_for(*inputs.x.shape) if in_fp8 else (inputs.x, None)
        if in_fp8:
            kernels.per_token_group_fp8_quant(
                inputs.x, x, scales, _FP8_BLOCK, 1e-10, -448.0, 448.0, False, False, False
            )
        gates_and_ups = product(x, scales, inputs.matrices[0], tables, False).flatten(0, 1)
        x, scales = room_for(ids.numel(), case.width)
        if in_fp8:
            kernels.silu_and_mul_per_block_quant(x, gates_and_ups, scales, _FP8_BLOCK, None, False)
        else:
            kernels.silu_and_mul(x, gates_and_ups)
        out = torch.empty_like(inputs.x)
        vllm_kernels.operators("_moe_C").moe_sum(product(x, scales, inputs.matrices[1], tables, True), out)
        return out

    return call
