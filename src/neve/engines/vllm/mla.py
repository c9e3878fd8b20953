"""vLLM's latent attention, whose decoding is `mla_attention`. Prompts stay with vLLM's own backend for them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

import neve


class NeveMlaBackend(MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return NeveMla

    @staticmethod
    def get_builder_cls() -> type:
        return NeveMlaMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [512 + 64]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@dataclasses.dataclass
class NeveMlaDecodeMetadata(MLACommonDecodeMetadata):
    query_start_loc: Tensor


class NeveMlaMetadataBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Up to so many queries, reading the latents costs less than expanding them into keys and values.
    reorder_batch_threshold = 128

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, max_seq_len: int, query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor, num_decode_tokens: int, dcp_tot_seq_lens_device: Tensor | None,
    ) -> NeveMlaDecodeMetadata:  # fmt: skip
        return NeveMlaDecodeMetadata(block_table_tensor, seq_lens_device, None, query_start_loc_device)


class NeveMla(MLACommonImpl[MLACommonMetadata]):
    supports_dcp = False

    def __init__(self, **options: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if options.get(name):
                raise neve.UnsupportedError(f"neve's latent attention has no {name}")
        super().__init__(**options)

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        q_latent, q_rope = q.split(self.kv_lora_rank, -1) if isinstance(q, torch.Tensor) else q
        (latents, rope), batch = kv_c_and_k_pe_cache.split(self.kv_lora_rank, -1), attn_metadata.decode
        out = neve.mla_attention(
            q_latent, q_rope, latents, rope, batch.block_table, batch.seq_lens, scale=self.scale,
            q_offsets=batch.query_start_loc, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )  # fmt: skip
        return out, None
