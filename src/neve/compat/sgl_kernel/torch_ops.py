"""Defines `torch.ops.sgl_kernel`.

The default overloads have the later schemas, and `.early` those of March 2025 where they differ by more than a stream.
The kernels are not composite in autograd's eyes, so that an engine may register fakes of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neve.build.errors import UnsupportedError
from neve.compat.flashinfer import activation, norm
from neve.compat.flashinfer import sampling as samplers
from neve.compat.flashinfer.gemm import bmm_fp8
from neve.compat.sgl_kernel import allreduce, attention, elementwise, gemm, moe, quantize, speculative
from neve.compat.sgl_kernel.march_2025 import seeds_from

_LIBRARY = torch.library.Library("sgl_kernel", "FRAGMENT")
# Where the early ops take a stream, some later ones take `enable_pdl`.
_HINT = "int pdl_or_stream"


def _define(schema: str, function: Callable[..., Any], returns: str = "()") -> None:
    """`function` gets all the schema's arguments but the hint. Its result is dropped if the op has none."""
    name, _, arguments = schema.removesuffix(")").partition("(")
    listed = [*filter(None, arguments.split(", "))]
    if _HINT not in arguments:
        listed.append(f"{_HINT}=0")
    place = [argument.startswith(_HINT) for argument in listed].index(True)

    @torch.no_grad()
    def kernel(*given: Any) -> Any:
        _check_stream(sum(given[place : place + 1]))
        result = function(*given[:place], *given[place + 1 :])
        return None if returns == "()" else result

    _LIBRARY.define(f"{name}({', '.join(listed)}) -> {returns}")
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")


def _check_stream(stream: int) -> None:
    if stream not in (0, 1) and stream != torch.cuda.current_stream().cuda_stream:
        raise UnsupportedError("neve runs on torch's current stream, and this call names another")


def _output_first(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda out, *arguments: function(*arguments, out=out)


def _rope(
    q: Tensor, k: Tensor, q_rope: Tensor, k_rope: Tensor, cos_sin_cache: Tensor, positions: Tensor, interleave: bool,
    v: Any = None, k_buffer: Any = None, v_buffer: Any = None, slots: Any = None,
) -> None:  # fmt: skip
    store = None if v is None else elementwise.FusedSetKVBufferArg(v, k_buffer, v_buffer, None, None, slots)
    elementwise.apply_rope_with_cos_sin_cache_inplace(
        positions, q_rope.copy_(q), k_rope.copy_(k), q.shape[-1], cos_sin_cache, not interleave, store
    )


def _bmm_fp8(a: Tensor, b: Tensor, out: Tensor, a_scale: Tensor, b_scale: Tensor, *workspace_and_handle: Any) -> None:
    bmm_fp8(a, b, a_scale, b_scale, out.dtype, out)


def _fp4_quant(output: Tensor, input: Tensor, output_scale: Tensor, input_scale: Tensor) -> None:
    codes, scales = quantize.scaled_fp4_quant(input, input_scale)
    output.copy_(codes)
    output_scale.copy_(scales.view(output_scale.dtype).view(output_scale.shape))


def _limits(pairs: tuple[Any, ...]) -> list[Any]:
    """Each filter comes as a tensor or None, and a number."""
    return [number if tensor is None else tensor for tensor, number in zip(pairs[::2], pairs[1::2], strict=True)]


def _filter(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, out, *pair: out.copy_(function(x, *_limits(pair)))


def _define_sampler(name: str, *filters: str, with_success: bool) -> None:
    sampler = getattr(samplers, name)
    sampler = functools.partial(sampler, filter_apply_order="joint") if len(filters) == 2 else sampler
    limits = ", ".join(f"Tensor? maybe_{setting}_arr, float {setting}_val" for setting in filters)

    def filters_of(pairs: tuple[Any, ...]) -> dict[str, Any]:
        named = zip(filters, _limits(pairs), strict=True)
        return {setting: int(x) if setting == "top_k" and isinstance(x, float) else x for setting, x in named}

    def later(probs: Tensor, out: Tensor, indices: Tensor | None, *rest: Any) -> None:
        generator = next(iter(rest[2 * len(filters) + 1 :]), None)
        out.copy_(sampler(probs, **filters_of(rest[: 2 * len(filters)]), indices=indices, generator=generator))

    def early(probs: Tensor, uniform_samples: Tensor, *rest: Any) -> None:
        results = sampler(
            probs, **filters_of(rest[1 + with_success : -1]), **seeds_from(uniform_samples), return_valid=True
        )
        for out, result in zip(rest[: 1 + with_success], results, strict=False):
            out.copy_(result)

    outputs = "Tensor(a!) samples, Tensor(b!) success" if with_success else "Tensor(a!) samples"
    _define(
        f"{name}(Tensor probs, Tensor(a!) output, Tensor? maybe_indices, {limits}, bool deterministic, Generator? gen)",
        later,
    )
    _define(f"{name}.early(Tensor probs, Tensor uniform_samples, {outputs}, {limits}, bool deterministic)", early)


for _name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
    _define(f"{_name}(Tensor(a!) out, Tensor input)", _output_first(getattr(activation, _name)))
for _name in ("rmsnorm", "gemma_rmsnorm"):
    _define(f"{_name}(Tensor(a!) output, Tensor input, Tensor weight, float eps)", _output_first(getattr(norm, _name)))
for _name in ("fused_add_rmsnorm", "gemma_fused_add_rmsnorm"):
    _define(f"{_name}(Tensor(a!) input, Tensor(b!) residual, Tensor weight, float eps)", getattr(norm, _name))
_define(
    "apply_rope_pos_ids_cos_sin_cache(Tensor q, Tensor k, Tensor(a!) q_rope, Tensor(b!) k_rope, Tensor cos_sin_cache, "
    f"Tensor pos_ids, bool interleave, {_HINT}=0, Tensor? v=None, Tensor(c!)? k_buffer=None, "
    "Tensor(d!)? v_buffer=None, Tensor? kv_cache_loc=None)",
    _rope,
)
_define(
    "rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox)",
    elementwise.rotary_embedding,
)

for _name in ("merge_state", "merge_state_v2"):
    _define(
        f"{_name}(Tensor v_a, Tensor s_a, Tensor v_b, Tensor s_b, Tensor(a!) v_merged, Tensor(b!) s_merged)",
        getattr(attention, _name),
    )
_define(
    "lightning_attention_decode(Tensor q, Tensor k, Tensor v, Tensor past_kv, Tensor slope, Tensor(a!) output, "
    "Tensor(b!) new_kv)",
    attention.lightning_attention_decode,
)

_PRODUCT = "Tensor mat_a, Tensor mat_b, Tensor scales_a, Tensor scales_b, ScalarType out_dtype"
_define(f"fp8_scaled_mm({_PRODUCT}, Tensor? bias)", gemm.fp8_scaled_mm, "Tensor")
_define(f"int8_scaled_mm({_PRODUCT}, Tensor? bias)", gemm.int8_scaled_mm, "Tensor")
_define(f"fp8_blockwise_scaled_mm({_PRODUCT})", gemm.fp8_blockwise_scaled_mm, "Tensor")
_define("awq_dequantize(Tensor qweight, Tensor scales, Tensor qzeros)", gemm.awq_dequantize, "Tensor")
_define(
    "bmm_fp8(Tensor A, Tensor B, Tensor(a!) D, Tensor A_scale, Tensor B_scale, Tensor workspace_buffer, "
    "int cublas_handle)",
    _bmm_fp8,
)
_define(
    "cublas_grouped_gemm(Tensor[] inputs, Tensor[] weights, Tensor(a!)[] outputs, ScalarType out_dtype, "
    "int cublas_handle)",
    lambda *arguments: gemm.cublas_grouped_gemm(*arguments[:-1]),
)
_define(
    "cutlass_scaled_fp4_mm(Tensor(a!) out, Tensor a, Tensor b, Tensor block_scale_a, Tensor block_scale_b, "
    "Tensor alpha)",
    lambda out, *arguments: gemm.cutlass_scaled_fp4_mm(*arguments, out.dtype, out=out),  # type: ignore[misc]
)

_QUANTIZED = "Tensor input, Tensor(a!) output_q, Tensor(b!) output_s"
for _name in ("8bit", "fp8", "int8"):
    _define(
        f"sgl_per_token_group_quant_{_name}({_QUANTIZED}, int group_size, float eps, float fp8_min, float fp8_max, "
        "bool scale_ue8m0=False)",
        quantize.sgl_per_token_group_quant_8bit,
    )
_define(f"sgl_per_token_quant_fp8({_QUANTIZED})", quantize.sgl_per_token_quant_fp8)
_define(f"sgl_per_tensor_quant_fp8({_QUANTIZED}, bool is_static)", quantize.sgl_per_tensor_quant_fp8)
_define("scaled_fp4_quant(Tensor(a!) output, Tensor input, Tensor(b!) output_scale, Tensor input_scale)", _fp4_quant)

_SORTED = (
    "Tensor topk_ids, int num_experts, int block_size, Tensor(a!) sorted_token_ids, Tensor(b!) experts_ids, "
    "Tensor(c!) num_tokens_post_pad"
)
_CHOSEN = "Tensor(a!) topk_weights, Tensor(b!) topk_indices"
_define(f"moe_align_block_size({_SORTED}, Tensor cumsum_buffer, bool pad_sorted_token_ids)", moe.moe_align_block_size)
_define(
    f"moe_align_block_size.early({_SORTED}, Tensor token_cnts_buffer, Tensor cumsum_buffer)", moe.moe_align_block_size
)
_define(
    f"topk_softmax({_CHOSEN}, Tensor gating_output, bool renormalize, float moe_softcapping=0., "
    "Tensor? correction_bias=None)",
    moe.topk_softmax,
)
_define(f"topk_softmax.early({_CHOSEN}, Tensor(c!) token_expert_indices, Tensor gating_output)", moe.topk_softmax)
_define(f"topk_sigmoid({_CHOSEN}, Tensor gating_output, bool renormalize, Tensor? correction_bias)", moe.topk_sigmoid)
_define(
    "moe_fused_gate(Tensor input, Tensor bias, int num_expert_group, int topk_group, int topk, "
    "int num_fused_shared_experts=0, float routed_scaling_factor=0., bool apply_routed_scaling_factor_on_output=False)",
    moe.moe_fused_gate,
    "Tensor[]",
)
_define("moe_sum(Tensor input, Tensor(a!) output)", moe.moe_sum)
_define("moe_sum_reduce(Tensor input, Tensor(a!) output, float routed_scaling_factor)", moe.moe_sum_reduce)

_define("meta_size()", allreduce.meta_size, "int")
_define(
    "init_custom_ar(int[] ipc_tensors, Tensor rank_data, int rank, bool full_nvlink)", allreduce.init_custom_ar, "int"
)
_define(
    "init_custom_ar.early(int rank_id, int world_size, Tensor rank_data, int[] buffers, int[] tmp_result_buffers, "
    "int[] barrier_in, int[] barrier_out)",
    allreduce.init_custom_reduce,
    "int",
)
_define(
    "all_reduce(int fa, Tensor inp, Tensor(a!) out, int reg_buffer=0, int reg_buffer_sz_bytes=0)", allreduce.all_reduce
)
_define("register_buffer(int fa, int[] fake_ipc_ptrs)", allreduce.register_buffer)
_define("get_graph_buffer_ipc_meta(int fa)", allreduce.get_graph_buffer_ipc_meta, "(int[], int[])")
_define("register_graph_buffers(int fa, int[][] handles, int[][] offsets)", allreduce.register_graph_buffers)
_define("dispose(int fa)", allreduce.dispose)

_PATH = (
    "Tensor(a!) predicts, Tensor(b!) accept_index, Tensor(c!) accept_token_num, Tensor candidates, "
    "Tensor retrive_index, Tensor retrive_next_token, Tensor retrive_next_sibling"
)
_THRESHOLDS = (
    "Tensor target_probs, Tensor(d!) draft_probs, float threshold_single, float threshold_acc, bool deterministic"
)
for _name, _final in (("", "Tensor uniform_samples_for_final_sampling, "), (".early", "")):
    _define(
        f"tree_speculative_sampling_target_only{_name}({_PATH}, Tensor uniform_samples, {_final}{_THRESHOLDS})",
        speculative.tree_speculative_sampling_target_only,
    )
_define(f"verify_tree_greedy({_PATH}, Tensor target_predict)", speculative.verify_tree_greedy)
_define(
    "build_tree_kernel_efficient(Tensor parent_list, Tensor selected_index, Tensor verified_seq_len, "
    "Tensor(a!) tree_mask, Tensor(b!) positions, Tensor(c!) retrive_index, Tensor(d!) retrive_next_token, "
    "Tensor(e!) retrive_next_sibling, int topk, int depth, int draft_token_num, int tree_mask_mode=0)",
    speculative.build_tree_kernel_efficient,
)
_SEGMENTS = "Tensor x, Tensor input_indptr, Tensor output_indptr, Tensor(a!) y"
_define(f"segment_packbits({_SEGMENTS}, int batch_size, {_HINT})", speculative.segment_packbits)
_define(f"segment_packbits.early({_SEGMENTS})", speculative.segment_packbits)

for _name, _limit in (("top_k_renorm_probs", "int"), ("top_p_renorm_probs", "float"), ("top_k_mask_logits", "int")):
    _define(
        f"{_name}(Tensor probs, Tensor(a!) out, Tensor? maybe_{_name[:5]}_arr, {_limit} {_name[:5]}_val)",
        _filter(getattr(samplers, _name)),
    )
_define_sampler("min_p_sampling_from_probs", "min_p", with_success=False)
_define_sampler("top_p_sampling_from_probs", "top_p", with_success=True)
_define_sampler("top_k_top_p_sampling_from_probs", "top_k", "top_p", with_success=True)
