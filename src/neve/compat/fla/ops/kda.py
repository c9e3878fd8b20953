"""`fla.ops.kda`, the gated delta rule with a decay for each channel."""

from typing import Any

from torch import Tensor

from neve.compat.fla.ops.gated_delta_rule import chunk_gated_delta_rule

chunk_kda = chunk_gated_delta_rule


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    return chunk_gated_delta_rule(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, A_log=A_log,
        dt_bias=dt_bias, cu_seqlens=cu_seqlens, **options,
    )  # fmt: skip
