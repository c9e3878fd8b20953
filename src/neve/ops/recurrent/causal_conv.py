"""The short convolution over tokens that comes before a recurrent layer."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.recurrent.kernels import CAUSAL_CONV
from neve.ops.recurrent.requests import REQUEST_NAMES, Requests, check_requests, request_ranges, run_token_by_token
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import (
    Outputs,
    as_choice,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_shape,
)
from neve.runtime.operator import Operator
from neve.runtime.ranges import Range
from neve.runtime.records import A, Output, Rows, Strided, StridedUpdated
from neve.runtime.steps import Steps

_MOST_TAPS = 4


def causal_conv_(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    q_offsets: Tensor | None = None,
    fresh: Tensor | None = None,
    initial_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Convolves each channel with its own W weights, over a token and the W - 1 before it in its request.

    Args:
        x: `[tokens, channels]`.
        weight: `[channels, W]`, the token's own weight last.
        states: the pool, `[slots, W - 1, channels]`, with any strides and in x's dtype. A state is a request's last
            inputs, the oldest first. It may hold more of them than are needed, as transformers' does.
        bias: `[channels]`.
        activation: "silu" or None.
        slots, q_offsets, fresh, initial_slots: as in `gated_delta_rule_`.
        out: where to write, shaped like x. Without `q_offsets` it may be x.

    Returns:
        `[tokens, channels]`.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for float64, or for more than 4 weights or inputs in a state.
    """
    requests = Requests(slots, q_offsets, fresh, initial_slots)
    result: Tensor = _OPERATOR(CausalConv(requests, x, weight, bias, states, out, activation))[0]
    return result


class CausalConv(NamedTuple, Generic[A]):
    requests: Requests[A]
    x: Rows[A]
    weight: Strided[A]
    bias: Strided[A] | None
    states: StridedUpdated[A]
    out: Output[A]
    activation: str | None


def check_causal_conv(call: CausalConv[Array], on_gpu: bool) -> Outputs:
    x, weight, states = call.x, call.weight, call.states
    check_float(x, on_gpu)
    check_axes(x, "tokens", "channels")
    check_float(weight, on_gpu)
    check_axes(weight, "channels", "width")
    channels, taps = x.shape[1], weight.shape[1]
    check_shape(weight, [channels, max(taps, 1)], "at least one for each channel of x")
    if call.bias is not None:
        check_float(call.bias, on_gpu)
        check_shape(call.bias, [channels], "one for each channel of x")
    check_dtype(states, [x.dtype])
    check_axes(states, "slots", "inputs", "channels")
    shape = [states.shape[0], max(states.shape[1], taps - 1), channels]
    check_shape(states, shape, f"at least {taps - 1} inputs, as weight has a width of {taps}, then x's channels")
    check_requests(call.requests, x, states, on_gpu)
    if call.activation is not None:
        as_choice("activation", call.activation, ["silu"])
    if on_gpu:
        check_served_count("the width of weight", taps, _MOST_TAPS)
        check_served_count("the number of inputs in each of states", states.shape[1], _MOST_TAPS)
        check_served_count("the number of channels in x", channels, 2**30)
    return {"out": Allocation(x.shape, x.dtype)}


def causal_conv_reference(call: CausalConv[Tensor]) -> None:
    dtype = torch.promote_types(call.x.dtype, torch.float32)
    x, weights = call.x.clone(), call.weight.T.to(dtype).contiguous()
    bias = 0 if call.bias is None else call.bias.to(dtype)

    def take(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state, x[token, None]]).contiguous()
        result = (inputs[-len(weights) :].to(dtype) * weights).sum(0) + bias
        return inputs[1:], torch.nn.functional.silu(result) if call.activation else result

    run_token_by_token(call.requests, call.states, call.out, take)


def launch_causal_conv(call: CausalConv[Array], steps: Steps) -> None:
    if call.out.size > 0:
        steps.launch(
            CAUSAL_CONV, {"dtype": call.x.dtype}, x=call.x, weight=call.weight, bias=call.bias,
            **call.requests._asdict(), states=call.states, out=call.out, silu=call.activation is not None,
        )  # fmt: skip


def _ranges(call: CausalConv[Tensor]) -> Iterator[Range]:
    return request_ranges(call.requests, len(call.x), len(call.states))


_OPERATOR = Operator(
    "causal_conv", CausalConv, check=check_causal_conv, reference=causal_conv_reference, steps=launch_causal_conv,
    names=REQUEST_NAMES, ranges=_ranges,
    in_place=lambda call: (call.x, call.out) if call.requests.q_offsets is None else None,
)  # fmt: skip
