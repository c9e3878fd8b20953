"""The gated delta rule of Qwen3.5 and Qwen3-Next, and Kimi's delta attention."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.recurrent.recurrence import check_gate, check_options, check_recurrence, launch_recurrence
from neve.ops.recurrent.requests import REQUEST_NAMES, Requests, Snapshots, request_ranges, run_token_by_token
from neve.ops.rows.output_stage import beside
from neve.runtime.arrays import Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator
from neve.runtime.ranges import Range
from neve.runtime.records import A, Hint, Output, Rows, Strided, StridedUpdated
from neve.runtime.steps import Steps


def gated_delta_rule_(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    normalize: bool = True,
    scale: float | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    q_offsets: Tensor | None = None,
    fresh: Tensor | None = None,
    initial_slots: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
    snapshot_interval: int = 64,
    max_q_len: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """For each token, `S = exp(g) * S`, then `S += outer(k, beta * (v - k @ S))`. The result is `scale * q @ S`.

    Args:
        q, k: `[tokens, key heads, Dk]`. Head h of v uses key head `h // (heads / key heads)`.
        v: `[tokens, heads, Dv]`.
        g: the log of the decay, `[tokens, heads]`; or `[tokens, heads, Dk]` for a decay of each of S's rows.
        beta: `[tokens, heads]`.
        states: the pool, `[slots, heads, Dk, Dv]`, in float32 or v's dtype. Either of its last two dimensions may be
            the contiguous one.
        slots: `[requests]`, where each request's state is. One out of range marks padding, whose results are zeros.
            With `[requests, n]`, the states after a request's last n tokens, or after all if it has fewer, go to the
            first columns in order.
        normalize: whether q and k are first divided by `sqrt(sum(x ** 2) + 1e-6)`.
        scale: None is `Dk ** -0.5`.
        a_log, dt_bias: `[heads]`, and g's shape for one token. With `a_log`, g and beta are raw projections: the call
            uses `-exp(a_log) * softplus(g + dt_bias)` and `sigmoid(beta)`.
        q_offsets: `[requests + 1]`, where each request's tokens start. With None, each token is a request.
        fresh: bool `[requests]`. These start from zeros, whatever their slots hold.
        initial_slots: `[requests]`, where the states are read, if not in the first column of `slots`. It then marks the
            padding, and a slot out of range in `slots` only keeps that state from being written.
        snapshot_slots, snapshot_interval: `[requests, m]`, and a multiple of 32. For a prefix cache: the state after
            `(j + 1) * snapshot_interval` of a request's tokens in this call goes to column j's slot, if in range.
        max_q_len: a hint of the most tokens in a request. A small one spares two launches.
        batch_invariant: whether a request's bits must not depend on the others. A long one is then not cut into parts.
        out: where to write, shaped like v.

    Returns:
        `[tokens, heads, Dv]`.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for float64, a head dim that is no multiple of 8, or Dk over 256.
    """
    requests, snapshots = Requests(slots, q_offsets, fresh, initial_slots), Snapshots(snapshot_slots, snapshot_interval)
    options = normalize, scale, max_q_len, batch_invariant
    call = GatedDeltaRule(requests, snapshots, q, k, v, g, beta, a_log, dt_bias, states, out, *options)
    result: Tensor = _OPERATOR(call)[0]
    return result


class GatedDeltaRule(NamedTuple, Generic[A]):
    requests: Requests[A]
    snapshots: Snapshots[A]
    q: Rows[A]
    k: Rows[A]
    v: Rows[A]
    g: Strided[A]
    beta: Strided[A]
    a_log: Strided[A] | None
    dt_bias: Strided[A] | None
    states: StridedUpdated[A]
    out: Output[A]
    normalize: bool
    scale: float | None
    max_q_len: Hint[int] | None
    batch_invariant: bool


def check_gated_delta_rule(call: GatedDeltaRule[Array], on_gpu: bool) -> Outputs:
    outputs = check_recurrence(call.requests, call.q, call.k, call.v, call.states, keys_last=False, on_gpu=on_gpu)
    tokens, heads, _ = call.v.shape
    decays = [heads, call.k.shape[2]] if call.g.ndim == 3 else [heads]
    check_gate(call.g, [tokens, *decays], "v's tokens and heads, and optionally k's head dim", on_gpu)
    check_gate(call.beta, [tokens, heads], "v's tokens and heads", on_gpu)
    check_gate(call.a_log, [heads], "one for each head of v", on_gpu)
    check_gate(call.dt_bias, decays, "that of g for one token", on_gpu)
    if call.dt_bias is not None and call.a_log is None:
        raise ValueError("dt_bias is added to a raw g, so it needs a_log")
    check_options(call.requests, call.snapshots, call.max_q_len, on_gpu)
    return outputs


def scale_of(call: GatedDeltaRule[Array] | GatedDeltaRule[Tensor]) -> float:
    return float(max(call.k.shape[2], 1) ** -0.5) if call.scale is None else call.scale


def gated_delta_rule_reference(call: GatedDeltaRule[Tensor]) -> None:
    dtype = torch.promote_types(call.v.dtype, torch.float32)
    q, k, v, g, beta = (x.to(dtype).contiguous() for x in (call.q, call.k, call.v, call.g, call.beta))
    if call.normalize:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // k.shape[1], 1)[..., None] for x in (q * scale_of(call), k))
    if call.a_log is not None:
        rate = call.a_log.to(dtype).exp()
        steps = torch.nn.functional.softplus(g if call.dt_bias is None else g + call.dt_bias.to(dtype))
        g, beta = -(rate[:, None] if g.dim() == 3 else rate) * steps, beta.sigmoid()
    decays = (g if g.dim() == 3 else g[..., None]).exp()[..., None]

    def take(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        state = state.to(dtype).contiguous() * decays[token]
        state = state + k[token] * (beta[token, :, None] * (v[token] - (k[token] * state).sum(1)))[:, None]
        return state, (q[token] * state).sum(1)

    run_token_by_token(call.requests, call.states, call.out, take, call.snapshots)


def launch_gated_delta_rule(call: GatedDeltaRule[Array], steps: Steps) -> None:
    rule, inputs, gates = "delta", {"q": call.q, "k": call.k, "v": call.v}, {"g": call.g}
    if call.g.ndim == 3:
        g = beside(call.v, call.g, steps)
        assert g is not None
        rule, inputs["g"], gates = "channel_delta", g if g.strides[2] == 1 else steps.copied(g), {}
    launch_recurrence(
        rule, call.requests, call.snapshots, inputs, call.out, steps, max_q_len=call.max_q_len,
        batch_invariant=call.batch_invariant, **gates, beta=call.beta, a_log=call.a_log, dt_bias=call.dt_bias,
        skip=None, states=call.states, scale=scale_of(call), normalize=call.normalize, dt_min=0.0,
        dt_max=0.0, exponentiated=False,
    )  # fmt: skip


def _ranges(call: GatedDeltaRule[Tensor]) -> Iterator[Range]:
    return request_ranges(call.requests, len(call.v), len(call.states), call.snapshots.slots)


_OPERATOR = Operator(
    "gated_delta_rule", GatedDeltaRule, check=check_gated_delta_rule, reference=gated_delta_rule_reference,
    steps=launch_gated_delta_rule, names=REQUEST_NAMES, ranges=_ranges,
)  # fmt: skip
