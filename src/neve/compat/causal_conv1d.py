"""causal-conv1d's interface, as of 1.6."""

from torch import Tensor

import neve
from neve.compat.inference import finish_package
from neve.compat.refusals import refuse
from neve.compat.sequences import offsets_of_runs, packed, requests_of

__version__ = "1.6.0+neve"


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    rows, requests = packed(x.mT), requests_of(x.mT)
    if seq_idx is not None:
        refuse(initial_states=initial_states, return_final_states=return_final_states)
        requests = requests_of(rows[None], offsets := offsets_of_runs(seq_idx))
        requests["slots"].masked_fill_(seq_idx.flatten()[offsets[:-1]] < 0, -1)
    states = x.new_zeros(len(requests["slots"]), weight.shape[1] - 1, x.shape[1])
    if initial_states is not None:
        states.copy_(initial_states.mT)
    out = neve.causal_conv_(rows, weight, states, **requests, bias=bias, activation=_activation(activation))
    out = out.view(x.mT.shape).mT
    if not return_final_states:
        return out
    return out, states.mT if final_states_out is None else final_states_out.copy_(states.mT)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    refuse(cache_seqlens=cache_seqlens)
    tokens = x[:, None] if x.dim() == 2 else x.mT
    requests = requests_of(tokens) | ({} if conv_state_indices is None else {"slots": conv_state_indices})
    out = neve.causal_conv_(
        packed(tokens), weight, conv_state.mT, **requests, bias=bias, activation=_activation(activation)
    )
    return out if x.dim() == 2 else out.view(tokens.shape).mT


def _activation(name: str | None) -> str | None:
    return "silu" if name == "swish" else name


finish_package(__name__)
