"""`flashinfer.gdn_prefill`"""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.refusals import screen
from neve.compat.sequences import delta_gates, new_states, requests_of

_UNUSED = "use_cp", "_cp_chunk_len", "backend", "cu_seqlens_cpu", "use_affine_split", "_affine_split_count"


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    *,
    state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    max_seqlen: int | None = None,
    gate_domain: str = "linear",
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_is_logit: bool = False,
    batch_invariant: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    screen(options, unused=_UNUSED, switches=("checkpoint_every_n_tokens",))
    if cu_seqlens is None or gate_domain not in ("linear", "log") or (use_gate_in_kernel and A_log is None):
        raise ValueError('the call needs cu_seqlens, a gate_domain of "linear" or "log", and for a raw gate A_log')
    if q.shape[1] > k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if g is not None and gate_domain == "linear" and not use_gate_in_kernel:
        g = g.log()
    g, beta = (torch.full_like(v[..., 0], absent) if x is None else x for x, absent in ((g, 0), (beta, 1)))

    requests = requests_of(q[None], cu_seqlens)
    written = state_indices if output_state_indices is None else output_state_indices
    if state_indices is not None and initial_state is not None and output_state is initial_state:
        states = initial_state
        requests |= {"slots": written, "initial_slots": state_indices}
    else:
        if state_indices is not None and initial_state is not None:
            initial_state = initial_state[state_indices]
        states = new_states(initial_state, (len(cu_seqlens) - 1, *v.shape[1:], k.shape[2]), v)
    out = neve.gated_delta_rule_(
        q, k, v, **delta_gates(g, beta, A_log if use_gate_in_kernel else None, dt_bias, beta_is_logit),
        states=states.mT, **requests, normalize=use_qk_l2norm_in_kernel, scale=scale, max_q_len=max_seqlen,
        batch_invariant=batch_invariant, out=output,
    )  # fmt: skip
    if output_state is not None and output_state is not states:
        output_state[... if written is None else written] = states.to(output_state.dtype)
    return (out, states if output_state is None else output_state) if output_final_state else out
