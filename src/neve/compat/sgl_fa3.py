"""SGLang's FlashAttention 3: the same functions, with a few other keywords."""

from typing import Any

from torch import Tensor

from neve.compat import flash_attn_interface
from neve.compat.flash_attn_interface import get_scheduler_metadata as get_scheduler_metadata
from neve.compat.refusals import refuse


def is_fa3_supported(device: Any = None) -> bool:
    return True


def flash_attn_with_kvcache(*arguments: Any, **options: Any) -> Any:
    return flash_attn_interface.flash_attn_with_kvcache(*arguments, **_renamed(**options))


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, *, return_softmax_lse: bool = False,
    **options: Any,
) -> Any:  # fmt: skip
    return flash_attn_interface.flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, return_attn_probs=return_softmax_lse,
        **_renamed(**options),
    )  # fmt: skip


def _renamed(
    *, sinks: Tensor | None = None, score_mod: Any = None, aux_tensors: Any = None, mask_mod: Any = None,
    only_qv: bool = False, ver: int = 3, **options: Any,
) -> dict[str, Any]:  # fmt: skip
    refuse(score_mod=score_mod, aux_tensors=aux_tensors, mask_mod=mask_mod, only_qv=only_qv)
    return {"s_aux": sinks, **options}
