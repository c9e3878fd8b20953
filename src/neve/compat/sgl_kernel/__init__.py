"""sgl-kernel's interface, from March 2025 to sglang-kernel 0.4.12. Importing it defines `torch.ops.sgl_kernel`."""

from neve.compat.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from neve.compat.flashinfer.gemm import bmm_fp8
from neve.compat.flashinfer.norm import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, rmsnorm
from neve.compat.inference import finish_package
from neve.compat.sgl_kernel import torch_ops
from neve.compat.sgl_kernel.allreduce import (
    all_reduce,
    custom_dispose,
    custom_reduce,
    dispose,
    get_graph_buffer_ipc_meta,
    init_custom_ar,
    init_custom_reduce,
    meta_size,
    register_buffer,
    register_graph_buffers,
)
from neve.compat.sgl_kernel.attention import lightning_attention_decode, merge_state, merge_state_v2
from neve.compat.sgl_kernel.elementwise import (
    FusedSetKVBufferArg,
    apply_rope_with_cos_sin_cache_inplace,
    rotary_embedding,
)
from neve.compat.sgl_kernel.gemm import (
    awq_dequantize,
    cublas_grouped_gemm,
    cutlass_scaled_fp4_mm,
    fp8_blockwise_scaled_mm,
    fp8_scaled_mm,
    int8_scaled_mm,
)
from neve.compat.sgl_kernel.memory import set_kv_buffer_kernel, weak_ref_tensor
from neve.compat.sgl_kernel.moe import (
    moe_align_block_size,
    moe_fused_gate,
    moe_sum,
    moe_sum_reduce,
    topk_sigmoid,
    topk_softmax,
)
from neve.compat.sgl_kernel.quantize import (
    scaled_fp4_quant,
    sgl_per_tensor_quant_fp8,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_group_quant_fp8,
    sgl_per_token_group_quant_int8,
    sgl_per_token_quant_fp8,
)
from neve.compat.sgl_kernel.sampling import (
    min_p_sampling_from_probs,
    top_k_mask_logits,
    top_k_renorm_prob,
    top_k_renorm_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_prob,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)
from neve.compat.sgl_kernel.speculative import (
    build_tree_kernel_efficient,
    segment_packbits,
    tree_speculative_sampling_target_only,
    verify_tree_greedy,
)
from neve.compat.sgl_kernel.top_k import fast_topk

__version__ = "0.4.12+neve"

finish_package(__name__)
