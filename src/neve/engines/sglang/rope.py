"""Gives SGLang's attention modules of Llama's form one launch between their projection and their attention."""

import importlib
from typing import Any

import torch
from sglang.srt.models import utils
from torch import Tensor

from neve.engines import rope

# SGLang 1.0 has moved them.
_WRITES = (
    utils
    if hasattr(utils, "enable_fused_set_kv_buffer")
    else importlib.import_module("sglang.srt.layers.attention.fused_set_kv_buffer")
)

_CLASSES = [
    f"sglang.srt.models.{name}Attention" for name in ("llama.Llama", "qwen2.Qwen2", "qwen3.Qwen3", "qwen3_moe.Qwen3Moe")
]


def take(module: Any, dtype: torch.dtype) -> None:
    # These are the layers for which SGLang itself would fuse the write, into a cache in bfloat16.
    if rope.can_fuse(module, _CLASSES) and dtype == torch.bfloat16 and module.attn.k_scale is None:
        rope.take(module, _forward, dtype)


def _forward(module: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any) -> Tensor:
    is_fused = isinstance(hidden_states, Tensor) and hidden_states.shape[0] > 0 and module.attn.k_scale is None
    if not is_fused or not _WRITES.enable_fused_set_kv_buffer(forward_batch):
        result: Tensor = type(module).forward(module, positions, hidden_states, forward_batch)
        return result
    qkv, _ = module.qkv_proj(hidden_states)
    q, k, v = qkv.split([module.q_size, module.kv_size, module.kv_size], -1)
    write = _WRITES.create_fused_set_kv_buffer_arg(v, module.attn, forward_batch)
    k_cache, v_cache = (pool.view(len(pool), 1, -1, module.head_dim) for pool in (write.k_buffer, write.v_buffer))
    rope.rotate_and_append(module, qkv, positions, k_cache, v_cache, write.cache_loc)
    projected: Tensor = module.o_proj(module.attn(q, k, v, forward_batch, save_kv_cache=False))[0]
    return projected
