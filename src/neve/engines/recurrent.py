"""The recurrent layers of hybrid models, as both engines hold them. A state is `[heads, Dv, Dk]`, or `[heads, P, N]`.

Weights are read from their modules at each call, as an engine may load others while it runs.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import neve
from neve.engines.products import HALF
from neve.engines.start import START

_Made = TypeVar("_Made")
_WIDEST_KEYS = {"delta": 128, "channel_delta": 128, "scan": 256}


class Requests(NamedTuple):
    slots: Tensor
    q_offsets: Tensor | None = None
    fresh: Tensor | None = None


def take(
    rule: str, conv_weight: Tensor, activation: str, key_dim: int, value_dim: int, dtype: torch.dtype,
    state_dtypes: Sequence[torch.dtype],
) -> bool:  # fmt: skip
    """Whether neve serves such a layer, prompts on the tensor cores included. The convolution's state comes first."""
    has_served_dtypes = dtype in HALF and state_dtypes[0] == dtype and state_dtypes[1] in (dtype, torch.float32)
    has_served_dims = key_dim % 8 == value_dim % 8 == 0 and key_dim <= _WIDEST_KEYS[rule] and conv_weight.shape[-1] <= 4
    if not (has_served_dtypes and has_served_dims and activation in ("silu", "swish")):
        return False
    START.took("recurrent")
    rows = conv_weight.new_zeros(1, 1, key_dim, dtype=dtype)
    START.will_call(("convolution", dtype), functools.partial(_rehearse_convolution, rows[0]))
    START.will_call((rule, dtype, key_dim), functools.partial(_rehearse_recurrence, rule, rows))
    if rule == "delta":
        START.will_call(("decoding", dtype), functools.partial(_rehearse_decoding, rows))
    return True


@functools.cache
def report_step_left() -> None:
    print("neve leaves some steps of the recurrent layers to the engine, such as drafts", file=sys.stderr, flush=True)


def once_a_step(metadata: Any, layer: Any, make: Callable[[], _Made]) -> _Made:
    """The first layer to be given `metadata` makes it for all, anew each time, so that CUDA graphs record it."""
    if vars(metadata).setdefault("neve_first_layer", layer) is layer:
        metadata.neve_made = make()
    made: _Made = metadata.neve_made
    return made


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, requests: Requests) -> Tensor:
    """`states` is `[slots, inputs, channels]`. Inputs past those that a prompt leaves are for the engine's drafts."""
    return neve.causal_conv_(
        x, weight.data.flatten(1), states[:, : weight.shape[-1] - 1], bias=None if bias is None else bias.data,
        activation="silu", **requests._asdict(),
    )  # fmt: skip


def raw_gates(layer: Any, g: Tensor, beta: Tensor, tokens: int) -> dict[str, Any]:
    """A delta rule's keywords. g and beta come in any shape that starts with the tokens, and may have more of those."""
    a_log = layer.A_log.data.flatten()
    dt_bias = layer.dt_bias.data.view(len(a_log), -1).squeeze(1)
    g, beta = g.reshape(-1, *dt_bias.shape)[:tokens], beta.reshape(-1, len(a_log))[:tokens]
    return {"g": g, "beta": beta, "a_log": a_log, "dt_bias": dt_bias}


def conv_delta_rule(
    qkv: Tensor, weight: Tensor, bias: Tensor | None, conv_states: Tensor, states: Tensor, requests: Requests,
    **options: Any,
) -> Tensor:  # fmt: skip
    return neve.conv_delta_rule_(
        qkv, weight.data.flatten(1), conv_states[:, : weight.shape[-1] - 1], states=states.mT,
        conv_bias=None if bias is None else bias.data, **requests._asdict(), **options,
    )  # fmt: skip


def scan(
    mixer: Any, xbc: Tensor, dt: Tensor, conv_states: Tensor, states: Tensor, requests: Requests, **options: Any
) -> Tensor:
    """A Mamba-2 layer between its projection and its norm."""
    _, heads, value_dim, key_dim = states.shape
    xbc = convolve(xbc, mixer.conv1d.weight, mixer.conv1d.bias, conv_states, requests)
    x, (b, c) = xbc[:, : heads * value_dim], xbc[:, heads * value_dim :].unflatten(1, (2, -1, key_dim)).unbind(1)
    return neve.selective_scan_(
        x.unflatten(1, (heads, value_dim)), dt, mixer.A.data, b, c, states, d=mixer.D.data, dt_bias=mixer.dt_bias.data,
        exponentiated=True, **requests._asdict(), **options,
    )  # fmt: skip


def _rehearse_convolution(x: Tensor) -> None:
    neve.causal_conv_(x, x.new_zeros(x.shape[1], 2), x[None].clone(), x.new_zeros(1, dtype=torch.int32))


def _rehearse_recurrence(rule: str, rows: Tensor) -> None:
    gate, key_dim = rows[..., 0], rows.shape[2]
    pool = rows.new_zeros(1, 1, key_dim, key_dim), rows.new_zeros(1, dtype=torch.int32)
    if rule == "scan":
        neve.selective_scan_(rows, gate, gate[0], rows, rows, *pool)
    else:
        neve.gated_delta_rule_(rows, rows, rows, gate if rule == "delta" else rows, gate, *pool)


def _rehearse_decoding(rows: Tensor) -> None:
    gate, key_dim = rows[..., 0], rows.shape[2]
    qkv, pool = rows[0].repeat(1, 3), (rows.new_zeros(1, 1, key_dim, key_dim), rows.new_zeros(1, dtype=torch.int32))
    convolution = qkv.new_zeros(3 * key_dim, 4), qkv.repeat(1, 3, 1)
    neve.conv_delta_rule_(qkv, *convolution, gate, gate, *pool)
