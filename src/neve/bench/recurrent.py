"""Inputs for the recurrent layers' suites, and neve's calls on them."""

from dataclasses import dataclass

import torch
from torch import Tensor

import neve
from neve.bench.recurrent_cases import RecurrentCase
from neve.bench.timing import Call


@dataclass(frozen=True)
class Inputs:
    """A scan's x, B and C are v, k and q, and its time step is `a`. Slot 0 is not used, as vLLM reserves it."""

    case: RecurrentCase
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    a_log: Tensor
    dt_bias: Tensor
    states: Tensor
    """`[slots, heads, value dim, key dim]`, as the engines keep them."""
    slots: Tensor
    offsets: Tensor
    conv: "RowInputs | None"

    @property
    def is_prompt(self) -> bool:
        return self.case.length > 16

    def gates(self) -> tuple[Tensor, Tensor]:
        """The log of the decay, and beta."""
        rate = self.a_log.exp()[:, None] if self.case.kind == "kda" else self.a_log.exp()
        return -rate * torch.nn.functional.softplus(self.a.float() + self.dt_bias), self.b.float().sigmoid()


@dataclass(frozen=True)
class RowInputs:
    """Those of the convolution, or of the norm, whose gate is `z`."""

    case: RecurrentCase
    x: Tensor
    z: Tensor
    weight: Tensor
    states: Tensor
    slots: Tensor
    offsets: Tensor


def draw_inputs(case: RecurrentCase, device: str = "cuda") -> Inputs | RowInputs:
    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    indices = torch.arange(case.requests + 1, dtype=torch.int32, device=device)
    requests, pool, tokens = (indices[1:].clone(), indices * case.length), case.requests + 1, case.tokens
    conv = None
    if case.kind == "conv" or case.convolves:
        x, weight, states = randn(tokens, case.channels), randn(case.channels, 4), randn(pool, 3, case.channels)
        conv = RowInputs(case, x, x, weight, states if case.channels_last else states.mT.contiguous().mT, *requests)
        if case.kind == "conv":
            return conv
    v = randn(tokens, case.heads, case.value_dim)
    if case.kind == "norm":
        return RowInputs(case, v, torch.randn_like(v), randn(case.value_dim), v, *requests)
    q, k = (torch.nn.functional.normalize(randn(tokens, case.key_heads, case.key_dim), dim=-1) for _ in "qk")
    decays = (case.heads, case.key_dim) if case.kind == "kda" else (case.heads,)
    a_log, dt_bias = torch.full((case.heads,), -3.0, device=device), torch.zeros(decays, device=device)
    states = torch.randn(pool, case.heads, case.value_dim, case.key_dim, device=device) / 10
    gates = randn(tokens, *decays), randn(tokens, case.heads), a_log, dt_bias
    return Inputs(case, q, k, v, *gates, states, *requests, conv)


def neve_call(inputs: Inputs | RowInputs) -> Call:
    case, slots = inputs.case, inputs.slots
    offsets = inputs.offsets if case.length > 1 else None
    if isinstance(inputs, RowInputs):
        x, z, weight, states = inputs.x, inputs.z, inputs.weight, inputs.states
        if case.kind == "norm":
            return lambda: neve.gated_rms_norm(x, z, weight)
        return lambda: neve.causal_conv_(x, weight, states, slots, activation="silu", q_offsets=offsets)
    q, k, v, a, b, a_log, dt_bias = inputs.q, inputs.k, inputs.v, inputs.a, inputs.b, inputs.a_log, inputs.dt_bias
    if case.kind == "scan":
        skip = torch.ones_like(a_log)
        return lambda: neve.selective_scan_(
            v, a, a_log, k, q, inputs.states, slots, d=skip, dt_bias=dt_bias, q_offsets=offsets
        )
    states = inputs.states.mT
    if conv := inputs.conv:
        return lambda: neve.conv_delta_rule_(
            conv.x, conv.weight, conv.states, a, b, states, slots, a_log=a_log, dt_bias=dt_bias
        )
    if inputs.is_prompt and not case.raw:
        g, beta = inputs.gates()
        return lambda: neve.gated_delta_rule_(q, k, v, g, beta, states, slots, normalize=False, q_offsets=offsets)
    return lambda: neve.gated_delta_rule_(
        q, k, v, a, b, states, slots, a_log=a_log, dt_bias=dt_bias, q_offsets=offsets, max_q_len=case.length
    )


def neve_call_apart(inputs: Inputs) -> Call:
    """A decoding step's convolution and delta rule, in a launch each."""
    assert inputs.conv is not None
    case, convolve, states = inputs.case, neve_call(inputs.conv), inputs.states.mT

    def both() -> Tensor:
        q, k, v = convolve().unflatten(1, (-1, case.key_dim)).split([case.key_heads, case.key_heads, case.heads], 1)
        return neve.gated_delta_rule_(
            q, k, v, inputs.a, inputs.b, states, inputs.slots, a_log=inputs.a_log, dt_bias=inputs.dt_bias
        )

    return both
