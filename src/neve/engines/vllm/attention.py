"""vLLM's attention backend, on `paged_attention`. Its cache is laid out as that of vLLM's FlashAttention."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)
from vllm.v1.attention.backends.utils import get_kv_cache_layout

import neve
from neve.engines.start import START

_FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class NeveBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return NeveAttention

    @staticmethod
    def get_builder_cls() -> type:
        return NeveMetadataBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        if get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= 512

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    supports_batch_invariance = supports_non_causal = supports_per_head_quant_scales = supports_sink = (
        supports_sliding_window
    ) = staticmethod(lambda: True)


@dataclasses.dataclass
class NeveMetadata:
    """vLLM's own fields, under its own names, which its speculative decoding reads."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class NeveMetadataBuilder(AttentionMetadataBuilder[NeveMetadata]):
    """neve balances its work on the device, so there is nothing to plan and any batch can be captured."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.model_config.rswa_window is not None:
            raise neve.UnsupportedError("neve's attention has no reference sliding window")

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> NeveMetadata:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise neve.UnsupportedError("neve's attention is causal for all of a batch's requests or for none")
        return NeveMetadata(
            batch.num_actual_tokens, batch.max_query_len, batch.query_start_loc, batch.seq_lens,
            batch.block_table_tensor, batch.slot_mapping, batch.causal,
        )  # fmt: skip

    def update_block_table(self, metadata: NeveMetadata, blk_table: Tensor, slot_mapping: Tensor) -> NeveMetadata:
        return dataclasses.replace(metadata, block_table=blk_table, slot_mapping=slot_mapping)


class NeveAttention(AttentionImpl[NeveMetadata]):
    supports_dcp = False

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: list[float] | None,
        sliding_window: int | None, kv_cache_dtype: str, logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER, kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, float(scale), num_kv_heads
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self.fp8_dtype = _FP8_CACHES.get(kv_cache_dtype)
        self._options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": logits_soft_cap or None,
            "window": None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
            "alibi_slopes": None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }

    def caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        k, v = kv_cache.view(self.fp8_dtype or kv_cache.dtype).transpose(1, 2).split(self.head_size, -1)
        return k, v

    def scales(self, layer: Any) -> dict[str, Any]:
        if self.fp8_dtype is None:
            return {}
        return {"k_scale": layer._k_scale.squeeze(), "v_scale": layer._v_scale.squeeze()}

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if self.attn_type not in _WITHOUT_CACHE:
            tokens = len(slots)
            neve.append_kv_(*self.caches(kv_cache), key[:tokens], value[:tokens], slots, **self.scales(layer))

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor,
        attn_metadata: NeveMetadata | None, output: Tensor, output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if (batch := attn_metadata) is None:  # vLLM is measuring its memory.
            return output.zero_()
        tokens, offsets = batch.num_actual_tokens, batch.query_start_loc
        sinks = None if self.sinks is None else self.sinks.data
        options: dict[str, Any] = {"sinks": sinks, "out": output[:tokens], "max_q_len": batch.max_query_len}
        options |= self._options
        if self.attn_type in _WITHOUT_CACHE:
            neve.ragged_attention(query[:tokens], key[:tokens], value[:tokens], offsets, offsets, **options)
        else:
            k_cache, v_cache = self.caches(kv_cache)
            neve.paged_attention(
                query[:tokens], k_cache, v_cache, batch.block_table[: len(batch.seq_lens)], batch.seq_lens,
                q_offsets=offsets, causal=batch.causal, **self.scales(layer), **options,
            )  # fmt: skip
        return output


def note(module: Any, config: Any) -> None:
    """Counts a module whose attention neve serves, and notes its kernels."""
    impl = getattr(module, "impl", None)
    if not type(impl).__module__.startswith("neve."):
        return
    assert impl is not None
    START.took("attention")
    q = torch.zeros(impl.num_heads, impl.head_size, dtype=config.model_config.dtype, device=module._k_scale.device)
    if not isinstance(impl, NeveAttention):
        START.will_attend_to_latents(q)
        return
    START.will_attend(q, impl.num_kv_heads, impl.head_size, impl.fp8_dtype or q.dtype)
    caches, slots = q.new_zeros(2, 1, 1, *q.shape), q.new_zeros(1, dtype=torch.int64)
    START.will_call(("append", q.dtype), lambda: neve.append_kv_(caches[0], caches[1], q[None], q[None], slots))
