"""Argument rules for experts and adapters. Needs no framework."""

import math
from typing import Any

from neve.build.own import HALF
from neve.ops.activation.rules import KINDS
from neve.ops.gemm import rules as gemm_rules
from neve.ops.quant.formats import Encoding
from neve.runtime.rules import (
    INDICES,
    SMALLEST_NORMAL,
    Allocation,
    Array,
    Arrays,
    Plan,
    as_choice,
    as_float,
    as_positive,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_served_dtype,
    check_shape,
)

_MOST_EXPERTS, _MOST_SLOTS = 1024, 2**30
_LANES = 32


def plan_route(
    arrays: Arrays, kernel: bool, top_k: int, score: str, renormalize: bool, groups: int, top_groups: int, scale: float
) -> Plan:
    logits = arrays["logits"]
    check_float(logits, kernel)
    check_axes(logits, "tokens", "experts")
    (tokens, experts), top_k = logits.shape, as_positive("top_k", top_k)
    groups, top_groups = as_positive("groups", groups), as_positive("top_groups", top_groups)
    if "bias" in arrays:
        check_float(arrays["bias"], kernel)
        check_shape(arrays["bias"], [experts], "one for each column of logits")
    if experts % groups != 0 or top_groups > groups:
        raise ValueError(
            f"groups must divide the {experts} experts and be at least top_groups, {top_groups}, not {groups}"
        )
    if top_k > experts // groups * top_groups:
        raise ValueError(f"top_k is {top_k}, but logits leaves only {experts // groups * top_groups} experts to choose")
    if kernel:
        check_served_count("the number of tokens in logits", tokens, _MOST_SLOTS)
        check_served_count("the number of experts in logits", experts, _MOST_EXPERTS)
        check_served_count("top_k", top_k, _LANES)
        check_served_count("groups", groups, _LANES)
    sigmoid = as_choice("score", score, ("softmax", "sigmoid")) == "sigmoid"
    outputs = Allocation((tokens, top_k), "float32"), Allocation((tokens, top_k), "int32")
    return Plan(outputs, (sigmoid, bool(renormalize), groups, top_groups, as_float("scale", scale)))


def plan_sort(arrays: Arrays, kernel: bool, num_experts: int, align: int) -> Plan:
    ids = arrays["ids"]
    if len(ids.shape) != 1:
        check_axes(ids, "tokens", "top_k")
    experts, align = as_positive("num_experts", num_experts), as_positive("align", align)
    room = math.prod(ids.shape) + experts * (align - 1)
    _check_choices(arrays, ids, "num_experts", experts, room, kernel)
    return Plan([Allocation((room,), "int32"), Allocation((experts + 1,), "int32")], (align,))


def plan_align(arrays: Arrays, kernel: bool, groups: int, align: int, lowest_id: int) -> Plan:
    (_, offsets), (align,) = plan_sort(arrays, kernel, groups, align)
    slots = math.prod(arrays["ids"].shape)
    # Callers whose ids are never negative leave no room for such a group.
    room = slots + min(groups + lowest_id, slots) * (align - 1)
    for name, least in (("order", room), ("run_ids", room // align), ("total", 1)):
        check_dtype(arrays[name], ["int32"])
        check_axes(arrays[name], "entries")
        if arrays[name].shape[0] < least:
            raise ValueError(f"{name} has {arrays[name].shape[0]} entries, but these ids may need {least}")
    if kernel:
        check_served_count("the length of order", arrays["order"].shape[0], _MOST_SLOTS)
    return Plan([offsets], (align, lowest_id))


def plan_moe(
    arrays: Arrays, kernel: bool, encodings: tuple[Encoding | None, ...], activation: str, interleaved: bool,
    limit: float | None,
) -> Plan:  # fmt: skip
    (x, up, down), constants, dtype = gemm_rules.check_operands(arrays, ("x", "w_up", "w_down"), encodings, kernel)
    check_axes(x, "tokens", "hidden")
    check_axes(up, "experts", "2 * intermediate", "hidden")
    check_axes(down, "experts", "hidden", "intermediate")
    (tokens, hidden), (experts, _, width), ids = x.shape, down.shape, arrays["ids"]
    check_shape(up, [experts, 2 * width, hidden], "a gate and an up for each column of w_down, and the width of x")
    if interleaved and (scale := arrays.get("w_up.global_scale")) and tuple(scale.shape[1:]) == (2,):
        raise ValueError("w_up.global_scale has one for each half of the rows, so the rows cannot be interleaved")
    check_axes(ids, "tokens", "top_k")
    check_shape(ids, [tokens, as_positive("the width of ids", ids.shape[1])], "a row for each token of x")
    check_float(arrays["weights"], kernel)
    check_shape(arrays["weights"], ids.shape, "that of ids")
    _check_choices(arrays, ids, "the number of experts in w_up", experts, math.prod(ids.shape), kernel)
    for name, weight, encoding in (("up_bias", up, encodings[1]), ("down_bias", down, encodings[2])):
        gemm_rules.check_weight(arrays, name, weight, encoding, kernel)

    out = Array("out", (tokens, down.shape[1]), dtype or (arrays["out"].dtype if "out" in arrays else "bfloat16"))
    check_float(out, kernel)
    if kernel:
        check_served_dtype(out, HALF)
    limit = 0.0 if limit is None else as_float("limit", limit, low=SMALLEST_NORMAL)
    own = KINDS.index(as_choice("activation", activation, KINDS)), bool(interleaved), limit
    return Plan([Allocation(out.shape, out.dtype)], (*constants, *own))


def plan_lora(arrays: Arrays, kernel: bool, scale: Any) -> Plan:
    (x, a, b, y), _, _ = gemm_rules.check_operands(arrays, ("x", "a", "b", "y"), (None,) * 4, kernel)
    check_axes(x, "tokens", "K")
    check_axes(a, "adapters", "rank", "K")
    check_axes(b, "adapters", "N", "rank")
    (tokens, depth), (adapters, features, rank), ids = x.shape, b.shape, arrays["adapter_ids"]
    check_shape(a, [adapters, rank, depth], "the adapters and the rank of b, and the width of x")
    check_shape(y, [tokens, features], "the tokens of x, and the rows of b")
    check_shape(ids, [tokens], "one for each token of x")
    _check_choices(arrays, ids, "the number of adapters in a", adapters, tokens, kernel)
    for weight in (a, b):
        gemm_rules.check_weight(arrays, "", weight, None, kernel)
    return Plan([], (as_float("scale", scale),))


def _check_choices(arrays: Arrays, ids: Array, what: str, experts: int, slots: int, kernel: bool) -> None:
    check_dtype(ids, INDICES)
    as_positive(what, experts)
    if "expert_map" in arrays:
        check_dtype(arrays["expert_map"], INDICES)
        check_axes(arrays["expert_map"], "all experts")
        as_positive("the length of expert_map", arrays["expert_map"].shape[0])
    if kernel:
        check_served_count(what, experts, _MOST_EXPERTS)
        check_served_count(f"the size of {ids.name}, with any padding,", slots, _MOST_SLOTS)
