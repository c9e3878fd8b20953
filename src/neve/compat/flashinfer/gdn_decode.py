"""`flashinfer.gdn_decode`"""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.refusals import refuse, screen
from neve.compat.sequences import packed, requests_of


def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """FlashInfer updates no state unless `disable_state_update` is False."""
    screen(options, unused=("backend",), switches=("cache_replayssm",))
    requests, updates = requests_of(q), disable_state_update is not None and not disable_state_update
    read = requests["slots"] if initial_state_indices is None else initial_state_indices
    written = read if output_state_indices is None else output_state_indices

    def run(states: Tensor, slots: Tensor, initial_slots: Tensor) -> Tensor:
        return neve.gated_delta_rule_(
            packed(q), packed(k), packed(v), a.flatten(0, 1), b.flatten(0, 1), states.mT, slots,
            normalize=use_qk_l2norm, scale=scale, a_log=A_log, dt_bias=dt_bias, q_offsets=requests["q_offsets"],
            initial_slots=initial_slots, max_q_len=q.shape[1],
            out=None if output is None else output.view(-1, *v.shape[2:]),
        ).view(v.shape)  # fmt: skip

    if (buffer := intermediate_states_buffer) is not None:
        refuse(ssm_state_indices=ssm_state_indices)
        # neve writes one pool, so each request starts from a copy in the buffer.
        (batch, length), room = q.shape[:2], buffer.stride(0) // buffer.stride(1)
        buffer[:batch, 0] = initial_state[read.clamp(min=0)]
        pool = buffer.as_strided(((batch - 1) * room + length, *buffer.shape[2:]), buffer.stride()[1:])
        slots = requests["slots"][:, None] * room + torch.arange(length, device=q.device)
        out = run(pool, slots, slots[:, 0].masked_fill(read < 0, -1))
    if buffer is None or updates:
        slots = written if updates else torch.full_like(read, -1)
        out = run(initial_state, slots if ssm_state_indices is None else ssm_state_indices, read)
    return out, initial_state


def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    states = state if initial_state is None else initial_state
    if states is None:
        raise ValueError("the call needs state, or the pool initial_state")
    return gated_delta_rule_mtp(
        q, k, v, states, initial_state_indices, A_log, a, dt_bias, b, scale, output, intermediate_states_buffer, None,
        disable_state_update, use_qk_l2norm, output_state_indices,
    )  # fmt: skip


def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    out, _ = gated_delta_rule_decode_pretranspose(q, k, v, state.mT, A_log, a, dt_bias, b, scale, output, use_qk_l2norm)
    return out, state
