"""The names that only have to resolve, as programs import them whether or not they use them. Calling one raises."""

_KV_TRANSFERS = [
    "transfer_kv_direct",
    *(f"transfer_kv_all_layer{form}" for form in ("", "_direct_lf_pf", "_lf_pf", "_lf_ph", "_mla", "_mla_lf_pf")),
    *(f"transfer_kv_per_layer{form}" for form in ("", "_direct_pf_lf", "_mla", "_mla_pf_lf", "_pf_lf", "_ph_lf")),
]

IMPORT_ONLY: dict[str | None, dict[str, list[str]]] = {
    None: {
        "flash_attn.flash_attn_interface": ["_get_block_size_n"],
        "flashinfer": ["BatchPrefillWithCausalBidirectionalRangesWrapper", "SfLayout"],
        "flashinfer.jit": ["JitSpec", "build_jit_specs"],
        "flashinfer.jit.attention": ["gen_batch_mla_module", "gen_batch_prefill_module", "gen_single_prefill_module"],
        "flashinfer.jit.gemm": ["gen_fp8_blockscale_gemm_sm90_module", "gen_gemm_module", "gen_gemm_sm90_module"],
        "flashinfer.jit.core": ["JitSpec", "build_jit_specs"],
        "flashinfer.quantization.nvfp4_quantization_utils": ["NVFP44Over6Config", "NVFP44Over6ErrMode"],
        "flashinfer.utils": ["FP4Tensor"],
    },
    # vLLM chooses its kernels by which of these it can find, so they are there for SGLang alone.
    "sglang": {
        "flashinfer": ["shuffle_matrix_a", "shuffle_matrix_sf_a", "trtllm_fp4_block_scale_moe"],
        "flashinfer.comm": [],
        "flashinfer.comm.mnnvl": ["CommBackend"],
        "flashinfer.fused_moe": [
            "convert_to_block_layout", "trtllm_fp4_block_scale_moe", "trtllm_fp4_block_scale_routed_moe",
            "trtllm_mxint4_block_scale_moe",
        ],
        "flashinfer.fused_moe.core": ["_maybe_get_cached_w3_w1_permute_indices", "get_w2_permute_indices_with_cache"],
        "flashinfer.prefill": ["cudnn_batch_prefill_with_kv_cache"],
        "sgl_kernel.kvcacheio": _KV_TRANSFERS,
        "sgl_kernel.quantization": [
            "ggml_dequantize", "ggml_moe_a8", "ggml_moe_a8_vec", "ggml_moe_get_block_size", "ggml_mul_mat_a8",
            "ggml_mul_mat_vec_a8",
        ],
    },
}  # fmt: skip
"""By the package that must have been imported for them to resolve, if any, and then by module."""
