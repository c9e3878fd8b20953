"""Gives vLLM's attention modules of Llama's form one launch between their projection and their attention."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import (
    Attention,
    get_attention_context,
    unified_attention_with_output,
)
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name, direct_register_custom_op

from neve.engines import rope
from neve.engines.vllm.attention import NeveAttention

_CLASSES = [
    f"vllm.model_executor.models.{name}Attention"
    for name in ("llama.Llama", "mixtral.Mixtral", "qwen2.Qwen2", "qwen3.Qwen3", "qwen3_moe.Qwen3Moe")
]
_OP = "neve_rope_attention"


def take(module: Any, config: Any) -> None:
    if not rope.can_fuse(module, _CLASSES):
        return
    layer = module.attn
    if type(layer) is not Attention or not isinstance(layer.impl, NeveAttention) or layer.attn_type != "decoder":
        return
    if layer.calculate_kv_scales or layer.kv_sharing_target_layer_name is not None:
        return
    # As attention does, the op reads each batch from Python, so it must stay outside the pieces that are captured.
    splitting_ops = config.compilation_config.splitting_ops
    if splitting_ops and f"vllm::{_OP}" not in splitting_ops:
        splitting_ops.append(f"vllm::{_OP}")
    layer.impl.owner = module
    rope.take(module, _forward, config.model_config.dtype)


def _forward(module: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    qkv, _ = module.qkv_proj(hidden_states)
    output = qkv.new_empty(qkv.shape[0], module.q_size)
    torch.ops.vllm.neve_rope_attention(qkv, positions, output, _encode_layer_name(module.attn.layer_name))
    projected: Tensor = module.o_proj(output)[0]
    return projected


def _rotate_and_attend(qkv: Tensor, positions: Tensor, output: Tensor, layer_name: LayerNameType) -> None:
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    impl = layer.impl
    # There are no slots while vLLM measures its memory, and then no attention either.
    if slots is not None:
        (k_cache, v_cache), tokens = impl.caches(kv_cache), len(slots)
        rope.rotate_and_append(
            impl.owner, qkv[:tokens], positions[:tokens], k_cache, v_cache, slots, **impl.scales(layer)
        )
    q, k, v = rope.heads_of(impl.owner, qkv)
    unified_attention_with_output(q, k, v, output.view(q.shape), layer_name)


direct_register_custom_op(
    _OP, _rotate_and_attend, ["qkv", "output"], lambda *arguments: None, dispatch_key="CompositeExplicitAutograd"
)
