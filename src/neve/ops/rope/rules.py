"""Argument rules for the rotary embeddings. Needs no framework."""

import math
from collections.abc import Sequence

from neve.ops.attention.options import kv_scale_constant
from neve.ops.attention.rules import check_append_kv
from neve.runtime import rows
from neve.runtime.rules import (
    INDICES,
    Array,
    Arrays,
    Plan,
    as_float,
    check_axes,
    check_dtype,
    check_served_count,
    check_shape,
)


def plan_rope(
    arrays: Arrays, kernel: bool, interleaved: bool, eps: float, k_scale: float | None, v_scale: float | None
) -> Plan:
    q, cos, appends = arrays["q"], arrays["cos"], "k_cache" in arrays
    rows.check_float_rows(q, kernel)
    if appends or len(q.shape) != 4:
        check_axes(q, "tokens", "heads", "head dim")
    parts = [arrays[name] for name in ("q", "k") if name in arrays]
    for x in parts[1:]:
        check_dtype(x, [q.dtype])
        if len(x.shape) != len(q.shape):
            raise ValueError(f"k must have the {len(q.shape)} dimensions of q, but its shape is {list(x.shape)}")
        check_shape(x, [*q.shape[:-2], *x.shape[-2:]], "the tokens of q")
    _check_angles(arrays, q)
    for x in parts:
        if not 0 < 2 * cos.shape[-1] <= x.shape[-1]:
            raise ValueError(
                f"cos has an angle for each pair of columns, so its width must be from 1 to half the head dim of "
                f"{x.name}, {x.shape[-1]}, not {cos.shape[-1]}"
            )
    if appends:
        check_append_kv(arrays, kernel)
        for name, x in (("q_weight", q), ("k_weight", arrays["k"])):
            if name in arrays:
                rows.check_operand_dtype(arrays[name], x)
                check_shape(arrays[name], x.shape[-1:], f"the head dim of {x.name}")
    if kernel:
        check_served_count("the number of rows of cos", cos.shape[0])
        check_served_count("tokens times heads", sum(math.prod(x.shape[:-1]) for x in parts), 2**30)
        if appends:
            check_served_count("the number of slots of k_cache", math.prod(arrays["k_cache"].shape[:2]))
    scales = kv_scale_constant("k_scale", k_scale), kv_scale_constant("v_scale", v_scale)
    return Plan((), (bool(interleaved), as_float("eps", eps, low=0), *scales))


def _check_angles(arrays: Arrays, q: Array) -> None:
    cos, sin = arrays["cos"], arrays["sin"]
    rows.check_operand_dtype(cos, q)
    if "positions" in arrays:
        check_axes(cos, "positions", "pairs")
        check_dtype(arrays["positions"], INDICES)
        _check_tokens(arrays["positions"], arrays["positions"].shape, q, "")
    else:
        _check_tokens(cos, cos.shape[:-1], q, " and then the pairs")
    check_dtype(sin, [cos.dtype])
    check_shape(sin, cos.shape, "that of cos")


def _check_tokens(array: Array, shape: Sequence[int], q: Array, rest: str) -> None:
    """A batch may share its angles."""
    tokens = tuple(q.shape[:-2])
    if tuple(shape) != tokens and (len(tokens) == 1 or (tuple(shape) != tokens[1:] and tuple(shape) != (1, tokens[1]))):
        raise ValueError(f"{array.name} must have the tokens of q, {list(tokens)}{rest}, not {list(array.shape)}")
