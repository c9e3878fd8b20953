"""FlashInfer's interface, as of 0.7.8."""

from neve.compat.flashinfer import gdn_decode, jit, utils
from neve.compat.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from neve.compat.flashinfer.cascade import (
    BatchDecodeWithSharedPrefixPagedKVCacheWrapper,
    BatchPrefillWithSharedPrefixPagedKVCacheWrapper,
    MultiLevelCascadeAttentionWrapper,
    merge_state,
    merge_state_in_place,
    merge_states,
)
from neve.compat.flashinfer.decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    fast_decode_plan,
    single_decode_with_kv_cache,
)
from neve.compat.flashinfer.fp4_quantization import (
    block_scale_interleave,
    e2m1_and_ufp8sf_scale_to_float,
    fp4_quantize,
    nvfp4_block_scale_interleave,
)
from neve.compat.flashinfer.gdn_prefill import chunk_gated_delta_rule
from neve.compat.flashinfer.gemm import (
    SegmentGEMMWrapper,
    bmm_bf16,
    bmm_fp8,
    mm_bf16,
    mm_fp4,
    mm_fp8,
    prepare_low_latency_gemm_weights,
    tgv_gemm_sm100,
)
from neve.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper
from neve.compat.flashinfer.norm import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, rmsnorm
from neve.compat.flashinfer.page import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
    nvfp4_quantize_append_paged_kv_cache,
    nvfp4_quantize_append_paged_kv_cache_with_slot_mapping,
)
from neve.compat.flashinfer.prefill import (
    BatchAttentionWithAttentionSinkWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from neve.compat.flashinfer.quantization import packbits, segment_packbits
from neve.compat.flashinfer.rope import (
    apply_llama31_rope,
    apply_llama31_rope_inplace,
    apply_llama31_rope_pos_ids,
    apply_llama31_rope_pos_ids_inplace,
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
)
from neve.compat.flashinfer.sampling import (
    chain_speculative_sampling,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    softmax,
    top_k_mask_logits,
    top_k_renorm_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)
from neve.compat.flashinfer.sparse import BlockSparseAttentionWrapper
from neve.compat.flashinfer.utils import autotune
from neve.compat.inference import finish_package

__version__ = "0.7.8+neve"

finish_package(__name__)
