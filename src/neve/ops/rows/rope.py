"""Rotary embeddings in place, alone and with all else that a layer does before attention."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple

from torch import Tensor

from neve.build.kernel import Variant
from neve.ops.kv_cache.append_kv import SCALE_NAMES, AppendKv, append_ranges, append_reference, check_append
from neve.ops.kv_cache.scales import split_scale
from neve.ops.rows.kernels import ROPE
from neve.ops.rows.output_stage import beside
from neve.ops.rows.rms_norm import normalize
from neve.ops.rows.rotation import rotate_tokens
from neve.runtime.arrays import Array
from neve.runtime.checks import (
    FLOATS,
    INDICES,
    Outputs,
    as_float,
    check_axes,
    check_dtype,
    check_served_count,
    check_shape,
)
from neve.runtime.operator import Operator
from neve.runtime.ranges import Range
from neve.runtime.records import A, Rows, Strided, Updated
from neve.runtime.row_checks import check_float_rows
from neve.runtime.steps import Steps


def rope_(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    positions: Tensor | None = None,
    interleaved: bool = False,
    axes: Tensor | None = None,
) -> None:
    """Turns each pair `(a, b)` of each head into `(a * cos - b * sin, b * cos + a * sin)`.

    Args:
        q, k: `[tokens, heads, head dim]` or `[batch, tokens, heads, head dim]`, updated in place. k may be None.
        cos, sin: `[table rows, pairs]` with `positions`, and otherwise `[..., tokens, pairs]`; fastest in q's dtype or
            float32. Columns from `2 * pairs` on are left alone.
        positions: each token's row of the table. One outside it leaves the token as it is.
        interleaved: pair adjacent columns, not column `i` with `i + pairs`.
        axes: `[pairs]`, for M-RoPE. `positions` is then `[axes, ..., tokens]`, and this names the axis from which each
            pair takes its position. A pair whose axis or position is out of range takes the angle 0.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other, or q and k overlap.
        UnsupportedError: on a GPU, for float64.
    """
    _ROPE(Rope(q, k, cos, sin, positions, interleaved, axes))


def rope_append_kv_(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    axes: Tensor | None = None,
    weight_offset: float = 0.0,
) -> None:
    """In one launch: `rms_norm` of each head of q and k that has a weight, `rope_`, and `append_kv_`.

    Args:
        q, k: `[tokens, heads, head dim]`. They are updated in place, and rounded once.
        v: `[tokens, KV heads, head dim]`.
        cos, sin, positions, interleaved, axes: the rotation's, as in `rope_`.
        k_cache, v_cache, slots, k_scale, v_scale: the cache write's, as in `append_kv_`.
        q_weight, k_weight: `[head dim]`; without one, that side is not normalised.
        eps: is added to a head's mean square.
        weight_offset: is added to `q_weight` and `k_weight`: 1 for Gemma and Qwen3.5.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other, or those that are written overlap.
        UnsupportedError: on a GPU, unless q is bfloat16 or float16 and the head dims are multiples of 8.
    """
    (k_scales, k_constant), (v_scales, v_constant) = split_scale(k_scale), split_scale(v_scale)
    _ROPE_APPEND(
        Rope(
            q, k, cos, sin, positions, interleaved, axes, q_weight, k_weight, eps, weight_offset,
            v, k_cache, v_cache, slots, k_scales, v_scales, k_constant, v_constant,
        )
    )  # fmt: skip


class Rope(NamedTuple, Generic[A]):
    q: Updated[A]
    k: Updated[A] | None
    cos: Rows[A]
    sin: Rows[A]
    positions: Strided[A] | None
    interleaved: bool
    axes: Strided[A] | None
    q_weight: Rows[A] | None = None
    k_weight: Rows[A] | None = None
    eps: float = 0.0
    weight_offset: float = 0.0
    v: Rows[A] | None = None
    k_cache: Updated[A] | None = None
    v_cache: Updated[A] | None = None
    slots: Strided[A] | None = None
    k_scales: Strided[A] | None = None
    v_scales: Strided[A] | None = None
    k_scale: float | None = None
    v_scale: float | None = None


def _cache_write(call: Rope[Any]) -> AppendKv[Any]:
    return AppendKv(*[getattr(call, name) for name in AppendKv._fields])


def check_rope(call: Rope[Array], on_gpu: bool) -> Outputs:
    q, k, cos = call.q, call.k, call.cos
    check_float_rows(q, on_gpu)
    if call.k_cache is not None or q.ndim != 4:
        check_axes(q, "tokens", "heads", "head dim")
    if k is not None:
        check_dtype(k, [q.dtype])
        if k.ndim != q.ndim:
            raise ValueError(f"k must have the {q.ndim} dimensions of q, but its shape is {list(k.shape)}")
        check_shape(k, [*q.shape[:-2], *k.shape[-2:]], "the tokens of q")
    _check_angles(call)
    heads = 0
    for x, weight in ((q, call.q_weight), (k, call.k_weight)):
        if x is None:
            continue
        if not 0 < 2 * cos.shape[-1] <= x.shape[-1]:
            raise ValueError(
                f"cos has an angle for each pair of columns, so its width must be from 1 to half the head dim of "
                f"{x.name}, {x.shape[-1]}, not {cos.shape[-1]}"
            )
        if weight is not None:
            check_dtype(weight, FLOATS)
            check_shape(weight, x.shape[-1:], f"the head dim of {x.name}")
        heads += x.size // x.shape[-1]
    if call.k_cache is not None:
        check_append(_cache_write(call), on_gpu)
    if on_gpu:
        check_served_count("the number of rows of cos", cos.shape[0])
        check_served_count("tokens times heads", heads, 2**30)
        if call.k_cache is not None:
            check_served_count("the number of slots of k_cache", call.k_cache.shape[0] * call.k_cache.shape[1])
    as_float("eps", call.eps, low=0)
    return {}


def _check_angles(call: Rope[Array]) -> None:
    cos = call.cos
    check_dtype(cos, FLOATS)
    if call.positions is not None:
        check_axes(cos, "positions", "pairs")
        check_dtype(call.positions, INDICES)
        after_axes = "" if call.axes is None else " after its axes"
        _check_tokens(call.positions, call.positions.shape[call.axes is not None :], call.q, after_axes)
    else:
        _check_tokens(cos, cos.shape[:-1], call.q, " and then the pairs")
    if call.axes is not None:
        if call.positions is None or call.positions.shape[0] == 0:
            raise ValueError("axes needs positions, with a row for each axis")
        check_dtype(call.axes, INDICES)
        check_shape(call.axes, cos.shape[-1:], "one for each column of cos")
    check_dtype(call.sin, [cos.dtype])
    check_shape(call.sin, cos.shape, "that of cos")


def _check_tokens(array: Array, shape: Sequence[int], q: Array, rest: str) -> None:
    """The requests of a batch may share their angles."""
    tokens = q.shape[:-2]
    if shape != tokens and (len(tokens) == 1 or (shape != tokens[1:] and shape != (1, tokens[1]))):
        raise ValueError(f"{array.name} must have the tokens of q, {list(tokens)}{rest}, not {list(array.shape)}")


def rope_reference(call: Rope[Tensor]) -> None:
    for x, weight in ((call.q, call.q_weight), (call.k, call.k_weight)):
        if x is not None:
            normed = x if weight is None else normalize(x, weight, call.eps, call.weight_offset)
            x.copy_(rotate_tokens(normed, call.cos, call.sin, call.positions, call.axes, call.interleaved))
    if call.k_cache is not None:
        append_reference(_cache_write(call))


def launch_rope(call: Rope[Array], steps: Steps) -> None:
    variant: Variant = {"dtype": call.q.dtype, "appends": int(call.k_cache is not None)}
    steps.launch(ROPE, variant, **rope_arguments(call, steps))


def rope_arguments(call: Rope[Array], steps: Steps) -> dict[str, Any]:
    """The call's fields as a launcher takes them."""
    operands = {name: beside(call.q, getattr(call, name), steps) for name in ("cos", "sin", "q_weight", "k_weight")}
    return call._asdict() | operands | {"k_scale": call.k_scale or 1.0, "v_scale": call.v_scale or 1.0}


def rope_ranges(call: Rope[Tensor]) -> Iterator[Range]:
    yield Range("positions", call.positions, 0, len(call.cos) - 1)
    if call.positions is not None:
        yield Range("axes", call.axes, 0, len(call.positions) - 1)
    if call.k_cache is not None:
        yield from append_ranges(_cache_write(call))


def _operator(name: str, *required: str) -> Operator[Rope[Tensor]]:
    return Operator(
        name, Rope, check=check_rope, reference=rope_reference, steps=launch_rope, names=SCALE_NAMES, required=required,
        ranges=rope_ranges,
    )  # fmt: skip


_ROPE = _operator("rope")
_ROPE_APPEND = _operator("rope_append_kv", "k", "v", "k_cache", "v_cache", "slots")
