"""Which peers are timed on which cases. None of them is a dependency."""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn.attention import SDPBackend

from neve.bench import attention, attention_peers, gemm, model, moe, row_peers, sampling
from neve.bench.attention_cases import AttentionCase
from neve.bench.cases import Case
from neve.bench.gemm_cases import GemmCase
from neve.bench.model_cases import ModelCase
from neve.bench.moe_cases import MoeCase
from neve.bench.row_cases import RowCase
from neve.bench.sampling_cases import SamplingCase
from neve.bench.timing import Call

Adapter = Callable[[Any], Call]


class Peer(NamedTuple):
    distribution: str | None
    """None for another way to call neve."""
    adapter: Adapter
    serves: Callable[[Case], bool]


def _of_kind(kind: str) -> Callable[[Case], bool]:
    return lambda case: isinstance(case, AttentionCase) and case.kind == kind and not case.tree


def _torch_attention(backend: SDPBackend, *kinds: str) -> Peer:
    def serves(case: Case) -> bool:
        return isinstance(case, AttentionCase) and case.kind in kinds and case.window is None and not case.softcap

    return Peer("torch", functools.partial(attention_peers.torch_attention, backend=backend), serves)


def _is_8_bit(case: Case) -> bool:
    return isinstance(case, GemmCase) and case.x == case.w._replace(block=case.x.block) and case.w.element_bytes == 1


def _has_weights(case: Case, format: str, block: tuple[int, int]) -> bool:
    return isinstance(case, GemmCase) and case.w == (format, block)


def _flashinfer(adapter: Callable[..., Call], kind: str, **options: Any) -> Peer:
    return Peer(_FLASHINFER, functools.partial(adapter, **options), _of_kind(kind))


def _flashinfer_model(backend: str) -> Peer:
    def serves(case: Case) -> bool:
        return isinstance(case, ModelCase) and (case.queries > 1) == (backend == "paged")

    return Peer(_FLASHINFER, functools.partial(model.flashinfer_call, backend=backend), serves)


_FLASHINFER = "flashinfer-python"
PEERS = {
    "flashinfer-cuda": _flashinfer(attention_peers.flashinfer_decode, "decode", tensor_cores=False),
    "flashinfer-tc": _flashinfer(attention_peers.flashinfer_decode, "decode", tensor_cores=True),
    "flashinfer-xqa": _flashinfer(attention_peers.flashinfer_xqa, "decode"),
    "flashinfer-paged": _flashinfer(attention_peers.flashinfer_prefill, "paged"),
    "flashinfer-mla": _flashinfer(attention_peers.flashinfer_mla, "latent"),
    "fa3": Peer("fa3-fwd", attention_peers.fa3, _of_kind("dense")),
    "cudnn": _torch_attention(SDPBackend.CUDNN_ATTENTION, "dense", "backward"),
    "torch-fa2": _torch_attention(SDPBackend.FLASH_ATTENTION, "backward"),
    "neve-apart": Peer(None, attention.neve_apart, _of_kind("mixed")),
    "neve-without-tree": Peer(
        None, attention.neve_without_tree, lambda case: isinstance(case, AttentionCase) and case.tree
    ),
    "flashinfer": Peer(
        _FLASHINFER,
        row_peers.flashinfer_call,
        lambda case: isinstance(case, RowCase) and row_peers.flashinfer_serves(case),
    ),
    "flashinfer-sampling": Peer(_FLASHINFER, sampling.flashinfer_call, lambda case: isinstance(case, SamplingCase)),
    **{f"cublas+flashinfer-{name}": _flashinfer_model(name) for name in ("cuda", "tc", "xqa", "paged")},
    "torch-compiled": Peer("torch", row_peers.compiled_call, lambda case: isinstance(case, RowCase)),
    "torch-grouped": Peer("torch", moe.torch_call, lambda case: isinstance(case, MoeCase)),
    "torch-8-bit": Peer("torch", gemm.torch_8_bit_call, _is_8_bit),
    "deepgemm": Peer(
        "sgl-deep-gemm", gemm.deepgemm_call, lambda case: _is_8_bit(case) and _has_weights(case, "fp8", (128, 128))
    ),
    "cublas-bf16": Peer("torch", gemm.cublas_call, lambda case: isinstance(case, GemmCase) and not _is_8_bit(case)),
    "torch-int4": Peer(
        "torch",
        gemm.torch_int4_call,
        lambda case: _has_weights(case, "int4", (1, 128)) and isinstance(case, GemmCase) and case.tokens <= 32,
    ),
}


def installed_versions() -> dict[str, str]:
    """The versions of the peers' distributions, but for those that `neve.compat` stands in for."""
    names = {peer.distribution for peer in PEERS.values() if peer.distribution}
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in sorted(names)}
    return {
        name: package.version for name, package in found.items() if package and not package.version.endswith("+neve")
    }
