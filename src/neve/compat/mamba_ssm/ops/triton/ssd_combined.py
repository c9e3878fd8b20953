"""`mamba_ssm.ops.triton.ssd_combined`"""

import math

import torch
from torch import Tensor

import neve
from neve.compat.refusals import refuse
from neve.compat.sequences import new_states, offsets_of_runs, packed, requests_of


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    if not dt_softplus:
        raise neve.UnsupportedError("neve's scan needs dt_softplus=True")
    rows, requests = packed(x), requests_of(x)
    lasts = requests["slots"]
    if seq_idx is not None:
        refuse(initial_states=initial_states)
        requests = requests_of(rows[None], offsets := offsets_of_runs(seq_idx))
        lasts = torch.searchsorted(offsets, (lasts + 1) * x.shape[1]) - 1
    elif return_varlen_states:
        raise ValueError("return_varlen_states needs seq_idx")
    states = new_states(initial_states, (len(requests["slots"]), *x.shape[2:], B.shape[3]), x)
    out = neve.selective_scan_(
        rows, dt.flatten(0, 1), A, packed(B), packed(C), states, **requests, d=D, dt_bias=dt_bias,
        dt_min=dt_limit[0], dt_max=dt_limit[1], exponentiated=True, max_q_len=x.shape[1],
    )  # fmt: skip
    if z is not None:
        neve.gated_rms_norm(out, packed(z), normalize=False, out=out)
    final = [states if seq_idx is None else states[lasts]] if return_final_states else []
    results = out.view(x.shape), *final, *([states] if return_varlen_states else [])
    return results if len(results) > 1 else results[0]
