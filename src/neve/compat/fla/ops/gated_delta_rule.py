"""`fla.ops.gated_delta_rule`"""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.refusals import refuse, screen
from neve.compat.sequences import delta_gates, new_states, packed, requests_of

_UNUSED = "cu_seqlens_cpu", "chunk_indices", "chunk_size", "disable_recompute", "safe_gate", "use_graph", "max_num_seqs"


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    screen(options, unused=_UNUSED, switches=("head_first", "return_intermediate_states", "transpose_state_layout"))
    if use_gate_in_kernel and A_log is None:
        raise ValueError("use_gate_in_kernel needs A_log")
    g, beta, a_log = g.flatten(0, 1), beta.flatten(0, 1), A_log if use_gate_in_kernel else None
    if a_log is not None and lower_bound is not None:
        shifted = g.float() if dt_bias is None else g.float() + dt_bias.view(g.shape[1:])
        g, a_log = lower_bound * (a_log.float().exp().view(-1, *[1] * (g.dim() - 2)) * shifted).sigmoid(), None
    if use_beta_sigmoid_in_kernel and allow_neg_eigval:
        beta, use_beta_sigmoid_in_kernel = 2 * beta.float().sigmoid(), False
    requests, sides = requests_of(q, cu_seqlens), (k.shape[3], v.shape[3])
    shape = len(requests["slots"]), v.shape[2], *(sides[::-1] if state_v_first else sides)
    states = new_states(initial_state, shape, v)
    out = neve.gated_delta_rule_(
        packed(q), packed(k), packed(v), **delta_gates(g, beta, a_log, dt_bias, use_beta_sigmoid_in_kernel),
        states=states.mT if state_v_first else states, **requests, normalize=use_qk_l2norm_in_kernel, scale=scale,
        max_q_len=q.shape[1],
    )  # fmt: skip
    return out.view(v.shape), states if output_final_state else None


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    refuse(gv=gv, gk=gk if g is not None else None)
    if g is None:
        g = torch.zeros_like(v[..., 0]) if gk is None else gk
    return chunk_gated_delta_rule(
        q, k, v, g, torch.ones_like(v[..., 0]) if beta is None else beta, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens, **options,
    )  # fmt: skip
