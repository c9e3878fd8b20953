"""The gated delta rule with the convolution before it."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from neve.build.own import HALF
from neve.ops.recurrent.causal_conv import CausalConv, causal_conv_reference, check_causal_conv, launch_causal_conv
from neve.ops.recurrent.gated_delta_rule import (
    GatedDeltaRule,
    check_gated_delta_rule,
    gated_delta_rule_reference,
    launch_gated_delta_rule,
    scale_of,
)
from neve.ops.recurrent.kernels import CONV_DELTA_RULE, KEY_DIMS, conv_delta_variant
from neve.ops.recurrent.requests import REQUEST_NAMES, Requests, Snapshots, request_ranges
from neve.runtime.arrays import Array, ceil_div
from neve.runtime.checks import Outputs, check_axes
from neve.runtime.gpu import Gpu
from neve.runtime.operator import Operator
from neve.runtime.ranges import Range
from neve.runtime.records import A, Hint, Output, Rows, Strided, StridedUpdated
from neve.runtime.steps import Steps

_TAPS, _BLOCK_VALUES, _LARGEST_CLUSTER = 4, 32, 16
# With more blocks, or a decay for each channel, the fused kernel costs more time than the launch that it saves.
_MOST_BLOCKS_FOR_AN_SM = 8


def conv_delta_rule_(
    qkv: Tensor,
    conv_weight: Tensor,
    conv_states: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    conv_bias: Tensor | None = None,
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
    """`causal_conv_` with SiLU and then `gated_delta_rule_`, bit for bit. On Hopper, a small step is one launch.

    Args:
        qkv: `[tokens, channels]`: the heads of q, of k and of v. Their number and sizes follow from `states`.
        conv_weight, conv_states, conv_bias: as `weight`, `states` and `bias` of `causal_conv_`. The two pools have the
            same slots.
        g, beta, states, slots, normalize, scale, a_log, dt_bias: as in `gated_delta_rule_`.
        q_offsets, fresh, initial_slots, snapshot_slots, snapshot_interval, max_q_len, batch_invariant, out: likewise.
            Snapshots are of `states` alone.

    Returns:
        `[tokens, heads, Dv]`.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: where either of the two would.
    """
    requests, snapshots = Requests(slots, q_offsets, fresh, initial_slots), Snapshots(snapshot_slots, snapshot_interval)
    tensors = qkv, conv_weight, conv_bias, g, beta, a_log, dt_bias, conv_states, states, out
    call = ConvDeltaRule(requests, snapshots, *tensors, normalize, scale, max_q_len, batch_invariant)
    result: Tensor = _OPERATOR(call)[0]
    return result


class ConvDeltaRule(NamedTuple, Generic[A]):
    requests: Requests[A]
    snapshots: Snapshots[A]
    qkv: Rows[A]
    conv_weight: Strided[A]
    conv_bias: Strided[A] | None
    g: Strided[A]
    beta: Strided[A]
    a_log: Strided[A] | None
    dt_bias: Strided[A] | None
    conv_states: StridedUpdated[A]
    states: StridedUpdated[A]
    out: Output[A]
    normalize: bool
    scale: float | None
    max_q_len: Hint[int] | None
    batch_invariant: bool


def _convolution(call: ConvDeltaRule[Any], out: Any) -> CausalConv[Any]:
    return CausalConv(call.requests, call.qkv, call.conv_weight, call.conv_bias, call.conv_states, out, "silu")


def _rule(call: ConvDeltaRule[Any], view: Callable[[int, int, int], Any]) -> GatedDeltaRule[Any]:
    """`view` gives the heads of q, k or v from their first channel, their number and their dim."""
    _, heads, key_dim, value_dim = call.states.shape
    keys = (call.qkv.shape[1] - heads * value_dim) // 2
    q, k, v = view(0, keys // key_dim, key_dim), view(keys, keys // key_dim, key_dim), view(2 * keys, heads, value_dim)
    shared = {name: getattr(call, name) for name in GatedDeltaRule._fields if name in call._fields}
    return GatedDeltaRule(q=q, k=k, v=v, **shared)


def _check(call: ConvDeltaRule[Array], on_gpu: bool) -> Outputs:
    check_causal_conv(_convolution(call, None), on_gpu)
    check_axes(call.states, "slots", "heads", "head dim of k", "head dim of v")
    (tokens, channels), (pool, heads, key_dim, value_dim) = call.qkv.shape, call.states.shape
    if channels <= heads * value_dim or key_dim == 0 or (channels - heads * value_dim) % (2 * key_dim) != 0:
        raise ValueError(
            f"qkv has {channels} channels. The {heads} heads of states take {heads * value_dim} for v, and the rest "
            f"must be as many heads of {key_dim} for q as for k"
        )
    if call.conv_states.shape[0] != pool:
        raise ValueError(f"conv_states must have the {pool} slots of states, but it has {call.conv_states.shape[0]}")
    return check_gated_delta_rule(_rule(call, lambda _, *head: call.qkv._replace(shape=(tokens, *head))), on_gpu)


def _reference(call: ConvDeltaRule[Tensor]) -> None:
    rows = torch.empty_like(call.qkv, memory_format=torch.contiguous_format)
    causal_conv_reference(_convolution(call, rows))
    gated_delta_rule_reference(
        _rule(call, lambda first, heads, dim: rows.narrow(1, first, heads * dim).unflatten(1, (heads, dim)))
    )


def _steps(call: ConvDeltaRule[Array], steps: Steps) -> None:
    if call.out.size == 0:
        return
    is_fused = _is_fused(call, steps.gpu)
    rows = call.qkv if is_fused else steps.empty(call.qkv.shape, call.qkv.dtype)
    rule = _rule(
        call, lambda first, heads, dim: steps.view(rows, (rows.shape[0], heads, dim), (rows.strides[0], dim, 1), first)
    )
    if not is_fused:
        launch_causal_conv(_convolution(call, rows), steps)
        launch_gated_delta_rule(rule, steps)
        return
    requests = call.requests
    steps.launch(
        CONV_DELTA_RULE, conv_delta_variant(rows.dtype), qkv=rows, k=rule.k, v=rule.v, conv_weight=call.conv_weight,
        conv_bias=call.conv_bias, g=call.g, beta=call.beta, a_log=call.a_log, dt_bias=call.dt_bias,
        slots=requests.slots, initial_slots=requests.initial_slots, fresh=requests.fresh, conv_states=call.conv_states,
        states=call.states, out=call.out, scale=scale_of(rule), normalize=call.normalize, sm_count=steps.gpu.sm_count,
    )  # fmt: skip


def _is_fused(call: ConvDeltaRule[Array], gpu: Gpu) -> bool:
    qkv, weight, inputs = call.qkv, call.conv_weight, call.conv_states
    _, heads, key_dim, value_dim = call.states.shape
    key_heads, blocks = (qkv.shape[1] - heads * value_dim) // (2 * key_dim), heads * ceil_div(value_dim, _BLOCK_VALUES)
    has_dense_weights = weight.shape[1] == _TAPS and weight.is_contiguous() and weight.address % 16 == 0
    # The kernel moves four channels at a time, with all three inputs of each if those are adjacent.
    runs = inputs._replace(strides=(inputs.strides[0], 0, 1)) if inputs.strides[1:] == (1, _TAPS - 1) else inputs
    return (
        gpu.tier.wgmma
        and call.requests.q_offsets is None
        and qkv.dtype in HALF
        and key_dim <= KEY_DIMS[0]
        and call.g.ndim == 2
        and blocks // key_heads <= _LARGEST_CLUSTER
        and blocks * qkv.shape[0] <= _MOST_BLOCKS_FOR_AN_SM * gpu.sm_count
        and has_dense_weights
        and weight.dtype == qkv.dtype
        and inputs.shape[1] == _TAPS - 1
        and runs.strides[2] == 1
        and all(rows.rows_start_on(4 * qkv.itemsize) for rows in (qkv, runs, call.out))
    )


def _ranges(call: ConvDeltaRule[Tensor]) -> Iterator[Range]:
    return request_ranges(call.requests, len(call.qkv), len(call.states), call.snapshots.slots)


_OPERATOR = Operator(
    "conv_delta_rule", ConvDeltaRule, check=_check, reference=_reference, steps=_steps, names=REQUEST_NAMES,
    ranges=_ranges,
)  # fmt: skip
