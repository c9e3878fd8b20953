"""A layer of experts."""

import functools
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from neve.build.own import HALF
from neve.ops.gemm import checks
from neve.ops.gemm.forms import aligned, meet_in_8_bits
from neve.ops.gemm.grouped.steps import GATINGS, Epilogue, Segments, launch_grouped_linear
from neve.ops.gemm.kernels import STREAMED_EXPERTS
from neve.ops.gemm.reference import multiply_by_matrix
from neve.ops.gemm.streamed.plan import Place, plan_stream
from neve.ops.moe.choices import check_choices, choice_ranges, local_experts, sorted_by_expert
from neve.ops.moe.kernels import MOE_SUM
from neve.ops.quant import formats
from neve.ops.quant import reference as quant_reference
from neve.ops.quant.encoded import Encoded, encoded, values_of
from neve.ops.quant.operand import Operand, operand_of
from neve.ops.quant.quantized import Quantized
from neve.ops.quant.result import Result, quantize_into
from neve.ops.rows.activation import KINDS, Activation, activate, check_options, launch_activation
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import (
    Outputs,
    as_positive,
    check_axes,
    check_dtype,
    check_float,
    check_served_dtype,
    check_shape,
)
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows, Strided
from neve.runtime.steps import Steps, flattens_in_place


def moe(
    x: Tensor | Quantized,
    w_up: Tensor | Quantized,
    w_down: Tensor | Quantized,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    interleaved: bool = False,
    limit: float | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    gated: bool = True,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum over its experts of `down(activation(gate) * up)`.

    Args:
        x: `[tokens, hidden]`.
        w_up: `[experts, 2 * intermediate, hidden]`, the gates' rows first.
        w_down: `[experts, hidden, intermediate]`.
        weights, ids: `[tokens, top_k]`, as `moe_route` gives them. An id out of range adds nothing.
        activation, interleaved, limit: as in `neve.activation`, for the rows of `w_up`.
        up_bias, down_bias: `[experts, rows]`.
        expert_map: for each id its place in the weights, or -1.
        batch_invariant: a token's bits do not depend on the others. Only `residual` and Blackwell need it.
        out: where to write; it may be `residual`.
        gated: if False an expert is `down(activation(up))`, and `w_up` is `[experts, intermediate, hidden]`.
        shared: the result of a shared expert, which is added. It has the shape and the dtype of the result.
        shared_gate: `[tokens]` or `[tokens, 1]`; `shared` is first multiplied by the sigmoid of this.
        residual: is added too, and has the shape and the dtype of the result.

    Returns:
        `[tokens, hidden]`, in x's dtype; if x is quantised, in that of `out` or of what is added, or else bfloat16.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other.
        UnsupportedError: on a GPU, for float32, more than 1,024 experts, or widths that `linear` does not take.
    """
    call = Moe(
        operand_of(x), operand_of(w_up), operand_of(w_down), weights, ids, up_bias, down_bias, expert_map, out,
        activation, interleaved, limit, gated, shared, shared_gate, residual, batch_invariant,
    )  # fmt: skip
    result: Tensor = _OPERATOR(call)[0]
    return result


class Moe(NamedTuple, Generic[A]):
    x: Operand[A]
    w_up: Operand[A]
    w_down: Operand[A]
    weights: Strided[A]
    ids: Strided[A]
    up_bias: Strided[A] | None
    down_bias: Strided[A] | None
    expert_map: Strided[A] | None
    out: Output[A]
    activation: str
    interleaved: bool
    limit: float | None
    gated: bool
    shared: Rows[A] | None
    shared_gate: Strided[A] | None
    residual: Rows[A] | None
    batch_invariant: bool


def _check(call: Moe[Array], on_gpu: bool) -> Outputs:
    (x, up, down), plain_dtype = checks.check_operands((call.x, call.w_up, call.w_down), on_gpu)
    check_axes(x, "tokens", "hidden")
    check_axes(up, "experts", "2 * intermediate" if call.gated else "intermediate", "hidden")
    check_axes(down, "experts", "hidden", "intermediate")
    (tokens, hidden), (experts, _, width), ids = x.shape, down.shape, call.ids
    rows = "a gate and an up" if call.gated else "a row"
    check_shape(
        up, [experts, (1 + call.gated) * width, hidden], f"{rows} for each column of w_down, and the width of x"
    )
    checks.check_gate_scales(call.w_up, call.interleaved)
    check_axes(ids, "tokens", "top_k")
    check_shape(ids, [tokens, as_positive("the width of ids", ids.shape[1])], "a row for each token of x")
    check_float(call.weights, on_gpu)
    check_shape(call.weights, ids.shape, "that of ids")
    check_choices(ids, call.expert_map, "the number of experts in w_up", experts, ids.size, on_gpu)
    checks.check_weight(up, call.w_up.format, call.up_bias, on_gpu)
    checks.check_weight(down, call.w_down.format, call.down_bias, on_gpu)
    check_options("activation", call.activation, call.gated, call.interleaved, call.limit)

    like = call.out or call.residual or call.shared
    out = Array("out", (tokens, down.shape[1]), plain_dtype or (like.dtype if like else "bfloat16"), ())
    _check_addends(call, out, on_gpu)
    check_float(out, on_gpu)
    if on_gpu:
        check_served_dtype(out, HALF)
    return {"out": Allocation(out.shape, out.dtype)}


def _check_addends(call: Moe[Array], out: Array, on_gpu: bool) -> None:
    for addend in (call.shared, call.residual):
        if addend is not None:
            check_dtype(addend, [out.dtype])
            check_shape(addend, out.shape, "that of the result")
    if (gate := call.shared_gate) is not None:
        if call.shared is None:
            raise ValueError("shared_gate multiplies shared, which is None")
        check_float(gate, on_gpu)
        if gate.shape != (out.shape[0], 1):
            check_shape(gate, out.shape[:1], "one for each token")


def _activation_block(x: Encoded[Any], down: Encoded[Any]) -> int | None:
    """If x is in 8 bits in which `w_down` could meet it, so is the activation: in blocks so wide."""
    if not meet_in_8_bits(x, down):
        return None
    return min(x.block_columns, down.width) if x.has_block_scales else down.width


def _reference(call: Moe[Tensor]) -> None:
    x, up, down = encoded(call.x), encoded(call.w_up), encoded(call.w_down)
    dtype, exact = call.out.dtype, torch.promote_types(call.out.dtype, torch.float32)
    rows, local = values_of(x, exact), local_experts(call.ids, call.expert_map, len(up.data))
    results = rows.new_zeros(*local.shape, call.out.shape[1])
    for expert in local[local >= 0].unique().tolist():
        token, choice = torch.where(local == expert)
        sums = multiply_by_matrix(rows[token], up, expert, call.up_bias)
        hidden = activate(sums, call.activation, call.gated, call.interleaved, call.limit).to(dtype)
        if block := _activation_block(x, down):
            codes, scales, _ = quant_reference.quantize(hidden, None, x.code, 1, block, torch.float32, False, False)
            hidden = values_of(Encoded(codes, scales, code=x.code, block_columns=block), exact)
        projected = multiply_by_matrix(hidden.to(exact), down, expert, call.down_bias).to(dtype)
        results[token, choice] = projected.to(exact) * call.weights[token, choice, None].to(exact)
    terms = list(results.unbind(1))
    if call.shared is not None:
        factor = 1 if call.shared_gate is None else call.shared_gate.to(exact).reshape(-1, 1).sigmoid()
        terms.append(call.shared.to(exact) * factor)
    call.out.copy_(functools.reduce(torch.add, terms if call.residual is None else [*terms, call.residual]))


def _steps(call: Moe[Array], steps: Steps) -> None:
    if call.out.size > 0 and not _try_streaming(call, steps):
        _launch_grouped(call, steps)


def _try_streaming(call: Moe[Array], steps: Steps) -> bool:
    """Two launches for a few tokens. They sum in another order than the grouped kernel, which larger batches take."""
    x, up, down = encoded(call.x), encoded(call.w_up), encoded(call.w_down)
    (tokens, top_k), may_vary = call.ids.shape, call.residual is not None and not call.batch_invariant
    # With a map most choices are elsewhere, and their blocks would idle.
    if not may_vary or call.expert_map is not None or not _skips_sort(tokens, top_k, up.data.shape[0]):
        return False
    gap = down.width if call.gated and not call.interleaved else 1
    first = plan_stream(STREAMED_EXPERTS, x, up, steps.gpu, Place.FIRST, products=tokens * top_k, gap=gap)
    second = first and plan_stream(STREAMED_EXPERTS, x, down, steps.gpu, Place.SECOND, products=tokens, matrices=top_k)
    if not first or not second:
        return False
    # Any copy comes first, as the second launch must follow the first directly.
    of_up = first.arguments(up, steps)
    of_down = second.arguments(down, steps)
    hidden, addends = steps.empty((tokens * top_k, down.width), call.out.dtype), _addends(call, steps)
    first.launch(
        steps, x=aligned(x.data, steps), **of_up, bias=call.up_bias, ids=call.ids, weights=None,
        **dict.fromkeys(addends), out=hidden, activation=KINDS.index(call.activation), gated=call.gated,
        interleaved=call.interleaved, limit=call.limit or 0.0,
    )  # fmt: skip
    second.launch(
        steps, x=hidden, **of_down, bias=call.down_bias, ids=call.ids, weights=call.weights, **addends, out=call.out,
        activation=-1, gated=False, interleaved=False, limit=0.0,
    )  # fmt: skip
    return True


def _launch_grouped(call: Moe[Array], steps: Steps) -> None:
    x, up, down, out = encoded(call.x), encoded(call.w_up), encoded(call.w_down), call.out
    (tokens, top_k), experts = call.ids.shape, up.data.shape[0]
    if call.expert_map is None and flattens_in_place(call.ids, 2) and _skips_sort(tokens, top_k, experts):
        segments = Segments(weight_ids=steps.flattened(call.ids, 2))
    else:
        order, offsets = sorted_by_expert(call.ids, call.expert_map, experts, steps)
        segments = Segments(offsets, order=order)

    hidden = steps.empty((tokens * top_k, down.width), out.dtype)
    gating = "none" if not call.gated else "interleaved" if call.interleaved else "halves"
    epilogue = Epilogue(gating=GATINGS.index(gating), activation=KINDS.index(call.activation), limit=call.limit or 0.0)
    launch_grouped_linear(
        x,
        up,
        call.up_bias,
        hidden,
        segments._replace(slots_per_token=top_k),
        epilogue,
        steps,
        batch_invariant=call.batch_invariant,
    )
    if not call.gated:
        launch_activation(Activation(Result(hidden), hidden, call.activation, False, False, None), steps)
    block = _activation_block(x, down)
    activated = _quantized(hidden, str(call.x.format), block, steps) if block else Encoded(hidden)
    results = steps.empty((tokens, top_k, out.shape[1]), out.dtype)
    rows = steps.flattened(results, 2)
    launch_grouped_linear(
        activated, down, call.down_bias, rows, segments, Epilogue(scatters=True), steps, is_second=True
    )
    steps.launch(
        MOE_SUM, {"dtype": out.dtype}, results=results, weights=call.weights, ids=call.ids, expert_map=call.expert_map,
        **_addends(call, steps), out=out, experts=experts,
    )  # fmt: skip


def _addends(call: Moe[Array], steps: Steps) -> dict[str, Array | None]:
    gate = call.shared_gate and steps.view(call.shared_gate, call.shared_gate.shape[:1], call.shared_gate.strides[:1])
    return {"shared": call.shared, "shared_gate": gate, "residual": call.residual}


def _skips_sort(tokens: int, top_k: int, experts: int) -> bool:
    """Each choice is then a segment. So few choose the same expert that reading it twice costs less than a launch."""
    return tokens == 1 or 8 * tokens * top_k <= experts


def _quantized(hidden: Array, format: str, block: int, steps: Steps) -> Encoded[Array]:
    codes = steps.empty(*formats.data_layout("the activation", hidden.shape, format))
    scales = steps.empty(*formats.scale_layout_of(hidden.shape, format, (1, block), "column"))
    quantize_into(Result(codes, scales, format=format, block_rows=1, block_columns=block), hidden, steps)
    return Encoded(codes, scales, code=formats.FORMATS[format].code, block_columns=block)


_OPERATOR = Operator(
    "moe", Moe, check=_check, reference=_reference, steps=_steps, names=checks.operand_names("x", "w_up", "w_down"),
    in_place=lambda call: (call.residual, call.out),
    ranges=lambda call: choice_ranges("ids", call.ids, call.expert_map, len(call.w_up.data)),
)  # fmt: skip
