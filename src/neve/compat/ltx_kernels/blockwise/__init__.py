"""`ltx_kernels.blockwise`"""

from neve.compat.ltx_kernels.blockwise.functional import (
    blockwise_dequantize,
    fp6_blockwise_quantize_weights_torch,
    fp6_pack,
    fp6_pack_tensor,
    fp6_unpack,
    fp6_unpack_tensor,
    fp8_blockwise_quantize_weights_torch,
    rms_norm_rope,
    rms_norm_split_rope,
)
from neve.compat.ltx_kernels.blockwise.linear import (
    BlockwiseFP6Linear,
    BlockwiseFP8Linear,
    fp8_gemm_nt_sm89,
    fp8_gemm_nt_sm90,
)
from neve.compat.ltx_kernels.blockwise.triton_ops import (
    blockwise_quantize_adanorm_triton,
    blockwise_quantize_gelu_triton,
    blockwise_quantize_rms_fma_triton,
    blockwise_quantize_triton,
    gated_attention_triton,
)
