"""Puts neve's attention into SGLang's FlashAttention backend."""

from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention

from neve.compat import sgl_fa3
from neve.engines.start import START

_LATENT_DIMS = (512 + 64, 512)


def _kernels(load_theirs: Any) -> dict[str, Any]:
    return {name: getattr(sgl_fa3, name) for name in ("flash_attn_with_kvcache", "flash_attn_varlen_func")}


def _without_schedules(initialize: Any, backend: Any, *arguments: Any, **options: Any) -> None:
    initialize(backend, *arguments, **options)
    backend._get_scheduler_metadata = None


HOOKS: dict[str, Any] = {
    "sglang.kernels.ops.attention.flash_attention_v3._load_fa3_kernels": _kernels,
    "sglang.srt.layers.attention.flashattention_backend.FlashAttentionBackend.__init__": _without_schedules,
}


def note(module: Any, dtype: torch.dtype, device: torch.device, kv_cache_dtype: str) -> None:
    if not isinstance(module, RadixAttention):
        return
    START.took("attention")
    q = torch.zeros(module.tp_q_head_num, module.qk_head_dim, dtype=dtype, device=device)
    if (module.qk_head_dim, module.v_head_dim) == _LATENT_DIMS:
        START.will_attend_to_latents(q)
    elif module.qk_head_dim % 8 == 0 and module.qk_head_dim <= 256:
        cache_dtype = torch.float8_e4m3fn if kv_cache_dtype == "fp8_e4m3" else dtype
        START.will_attend(q, module.tp_k_head_num, module.v_head_dim, cache_dtype)
