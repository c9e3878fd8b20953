"""Which peers are timed on which cases. None of them is a dependency."""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.nn.attention import SDPBackend

from neve.bench import (
    attention,
    attention_peers,
    fused,
    gemm,
    gemm_peers,
    indexer,
    model,
    moe,
    moe_peers,
    recurrent,
    recurrent_peers,
    row_peers,
    sampling,
)
from neve.bench.attention_cases import AttentionCase
from neve.bench.cases import Case
from neve.bench.fused_cases import FusedCase
from neve.bench.gemm_cases import GemmCase, Side
from neve.bench.indexer_cases import IndexerCase
from neve.bench.model_cases import ModelCase
from neve.bench.moe_cases import MoeCase
from neve.bench.recurrent_cases import RecurrentCase
from neve.bench.row_cases import RowCase
from neve.bench.sampling_cases import SamplingCase
from neve.bench.timing import Call

Adapter = Callable[..., Call]
Serves = Callable[[Case], bool]


class Peer(NamedTuple):
    distribution: str | None
    """None for another way to call neve."""
    adapter: Adapter
    serves: Serves
    tunings: Sequence[Mapping[str, Any]] = ({},)
    """Keywords of the adapter that an expert would try. The fastest counts."""
    eager: bool = False
    """Whether it launches on the default stream, where a CUDA graph would silently miss its kernels."""


def _attends(*kinds: str, sinks: bool = True) -> Serves:
    """Few peers have a latent cache in FP8, so those cases are a kind of their own."""

    def serves(case: Case) -> bool:
        if not isinstance(case, AttentionCase) or case.tree or case.kept_blocks or (case.sinks and not sinks):
            return False
        return ("latent-fp8" if case.kind == "latent" and case.fp8 else case.kind) in kinds

    return serves


def _suits_fa3_of_vllm(case: Case) -> bool:
    """Near a head dim of 72 it ends the process."""
    kinds = "dense", "ragged", "paged", "decode", "latent"
    return isinstance(case, AttentionCase) and case.head_dim % 64 == 0 and _attends(*kinds)(case)


def _indexes(operator: str) -> Serves:
    return lambda case: isinstance(case, IndexerCase) and case.operator == operator


def _torch_attention(backend: SDPBackend, *kinds: str) -> Peer:
    def serves(case: Case) -> bool:
        return isinstance(case, AttentionCase) and _attends(*kinds)(case) and case.window is None and not case.softcap

    return Peer("torch", functools.partial(attention_peers.torch_attention, backend=backend), serves)


def _multiplies(serves: Callable[[GemmCase], bool]) -> Serves:
    return lambda case: isinstance(case, GemmCase) and not case.beside_wider and serves(case)


def _is_8_bit(case: GemmCase) -> bool:
    return case.x == case.w._replace(block=case.x.block) and case.w.element_bytes == 1


def _has_experts(*formats: str | None, operator: str = "moe") -> Serves:
    return lambda case: (
        isinstance(case, MoeCase) and case.operator == operator and case.w.format in formats and not case.beside_wider
    )


def _samples(*operators: str) -> Serves:
    return lambda case: isinstance(case, SamplingCase) and case.operator in operators


def _recurs(*kinds: str) -> Serves:
    return lambda case: isinstance(case, RecurrentCase) and case.kind in kinds and not case.convolves


def _flashinfer(adapter: Adapter, kind: str, *, sinks: bool = False, **options: Any) -> Peer:
    return Peer(_FLASHINFER, functools.partial(adapter, **options), _attends(kind, sinks=sinks))


def _flashinfer_model(backend: str) -> Peer:
    def serves(case: Case) -> bool:
        return isinstance(case, ModelCase) and case.vocabulary > 0 and (case.queries > 1) == (backend == "paged")

    return Peer(_FLASHINFER, functools.partial(model.flashinfer_call, backend=backend), serves)


def _neve_with(wider: Side) -> Peer:
    def adapter(inputs: Any) -> Call:
        return (gemm.neve_call if isinstance(inputs.case, GemmCase) else moe.neve_call)(inputs, wider=wider)

    return Peer(None, adapter, lambda case: isinstance(case, GemmCase | MoeCase) and case.beside_wider)


_FLASHINFER, _HUMMING = "flashinfer-python", "humming-kernels"
_FP8_BLOCKS = Side("fp8", (128, 128))
_IS_W4A16 = _multiplies(lambda case: case.x.format is None and case.w.format == "int4")
PEERS = {
    "flashinfer-cuda": _flashinfer(attention_peers.flashinfer_decode, "decode", tensor_cores=False),
    "flashinfer-tc": _flashinfer(attention_peers.flashinfer_decode, "decode", tensor_cores=True),
    "flashinfer-xqa": _flashinfer(attention_peers.flashinfer_xqa, "decode", sinks=True),
    "flashinfer-paged": _flashinfer(attention_peers.flashinfer_prefill, "paged"),
    "flashinfer-mla": _flashinfer(attention_peers.flashinfer_mla, "latent"),
    "fa3": Peer("fa3-fwd", attention_peers.fa3, _attends("dense")),
    "fa3-vllm": Peer(
        "vllm",
        attention_peers.fa3_of_vllm,
        _suits_fa3_of_vllm,
        [{"splits": count} for count in (0, 1, 32)],
    ),
    "fa4": Peer("flash-attn-4", attention_peers.fa4, _attends("dense", "paged", "backward")),
    "sageattention": Peer(
        "sageattention",
        attention_peers.sage_attention,
        lambda case: isinstance(case, AttentionCase) and case.kind == "dense" and case.in_8_bits,
        eager=True,
    ),
    "flashmla": Peer("vllm", attention_peers.flashmla, _attends("latent")),
    "flashmla-fp8": Peer("vllm", attention_peers.flashmla_fp8, _attends("latent-fp8")),
    "flashmla-sparse": Peer("vllm", attention_peers.flashmla_sparse, _attends("sparse")),
    "cudnn": _torch_attention(SDPBackend.CUDNN_ATTENTION, "dense", "backward"),
    "torch-fa2": _torch_attention(SDPBackend.FLASH_ATTENTION, "backward"),
    "torch-efficient": Peer(
        "torch",
        functools.partial(attention_peers.torch_attention, backend=SDPBackend.EFFICIENT_ATTENTION),
        lambda case: isinstance(case, AttentionCase) and case.kind in ("dense", "ragged") and case.kv_lens[0] < 256,
    ),
    "neve-exact": Peer(None, attention.neve_exact, lambda case: isinstance(case, AttentionCase) and case.in_8_bits),
    "neve-16-bit": Peer(None, attention.neve_16_bit, lambda case: isinstance(case, AttentionCase) and case.fp8),
    "deepgemm-logits": Peer("vllm", indexer.deepgemm_call, _indexes("index_scores")),
    "torch-topk": Peer("torch", indexer.torch_call, _indexes("top_k_indices")),
    "neve-apart": Peer(None, attention.neve_apart, _attends("mixed")),
    "neve-without-tree": Peer(
        None, attention.neve_without_tree, lambda case: isinstance(case, AttentionCase) and case.tree
    ),
    "flashinfer": Peer(
        _FLASHINFER,
        row_peers.flashinfer_call,
        lambda case: isinstance(case, RowCase) and row_peers.flashinfer_serves(case),
    ),
    "flashinfer-sampling": Peer(_FLASHINFER, sampling.flashinfer_call, _samples("sample", "sampling_probs")),
    "flashinfer-fused": Peer(
        _FLASHINFER,
        sampling.flashinfer_fused_call,
        lambda case: isinstance(case, SamplingCase) and "top_k" in case.options,
    ),
    "torch-logits": Peer("torch", sampling.torch_call, _samples("penalize_", "top_logprobs")),
    **{f"cublas+flashinfer-{name}": _flashinfer_model(name) for name in ("cuda", "tc", "xqa", "paged")},
    "torch-compiled": Peer("torch", row_peers.compiled_call, lambda case: isinstance(case, RowCase)),
    "torch-8-bit": Peer("torch", gemm_peers.torch_8_bit, _multiplies(_is_8_bit)),
    "cutlass": Peer("vllm", gemm_peers.cutlass, _multiplies(_is_8_bit)),
    "deepgemm": Peer("vllm", gemm_peers.deepgemm, _multiplies(lambda case: _is_8_bit(case) and case.w == _FP8_BLOCKS)),
    "cublas-bf16": Peer("torch", gemm_peers.cublas, _multiplies(lambda case: not _is_8_bit(case))),
    "humming": Peer(_HUMMING, gemm_peers.humming, _IS_W4A16),
    "marlin": Peer("vllm", gemm_peers.marlin, _IS_W4A16),
    "machete": Peer("vllm", gemm_peers.machete, _IS_W4A16),
    "torch-grouped": Peer(
        "torch",
        moe_peers.torch_grouped,
        lambda case: isinstance(case, MoeCase) and case.operator != "moe" and case.w.format is None,
    ),
    "deepgemm-grouped": Peer("vllm", moe_peers.deepgemm_grouped, _has_experts("fp8", operator="grouped_linear")),
    "triton": Peer(
        "vllm",
        moe_peers.triton,
        _has_experts(None, "fp8"),
        [{"tuned_for": card} for card in (None, "NVIDIA_H100_80GB_HBM3", "NVIDIA_H200")],
    ),
    "humming-moe": Peer(_HUMMING, moe_peers.humming, _has_experts("fp8", "int4", "mxfp4")),
    "flashinfer-gdn": Peer(
        _FLASHINFER,
        recurrent_peers.flashinfer,
        _recurs("delta"),
        [{"backend": name} for name in ("flashinfer", "auto")],
    ),
    "fla": Peer("fla-core", recurrent_peers.fla, _recurs("delta", "kda")),
    "triton-scan": Peer("vllm", recurrent_peers.vllm_scan, _recurs("scan")),
    "triton-conv": Peer("vllm", recurrent_peers.vllm_conv, _recurs("conv"), [{}, {"enable_pdl": True}]),
    "torch-norm": Peer("torch", recurrent_peers.compiled_norm, _recurs("norm")),
    "neve-parts": Peer(None, functools.partial(fused.neve_call, apart=True), lambda case: isinstance(case, FusedCase)),
    "neve-conv+rule": Peer(
        None, recurrent.neve_call_apart, lambda case: isinstance(case, RecurrentCase) and case.convolves
    ),
    "neve-fp8": _neve_with(_FP8_BLOCKS),
    "neve-bf16": _neve_with(Side()),
}
PORTABLE_PEERS = {
    "fa2": _torch_attention(SDPBackend.FLASH_ATTENTION, "dense"),
    "fa2-varlen": Peer("torch", attention_peers.fa2_varlen, _attends("decode", "paged", sinks=False)),
    "marlin": PEERS["marlin"],
}


def installed_versions() -> dict[str, str]:
    """The versions of the peers' distributions, but for those that `neve.compat` stands in for."""
    names = {peer.distribution for peer in PEERS.values() if peer.distribution}
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in sorted(names)}
    return {
        name: package.version for name, package in found.items() if package and not package.version.endswith("+neve")
    }
