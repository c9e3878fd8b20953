"""A layer of experts."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neve.ops.activation.activation import reference as activate
from neve.ops.gemm import operand
from neve.ops.gemm.forms import is_native
from neve.ops.gemm.grouped_launch import HALVES, INTERLEAVED, Finish, GroupedProduct, Rows
from neve.ops.gemm.operand import Operand
from neve.ops.moe import rules
from neve.ops.moe.kernels import MOE_SUM
from neve.ops.moe.moe_sort import local_experts, sort_on_gpu
from neve.ops.quant import reference as quant_reference
from neve.ops.quant.formats import CODES
from neve.ops.quant.output import find_quantizer
from neve.ops.quant.quantized import Quantized
from neve.runtime import tensors
from neve.runtime.launch import find_launch
from neve.runtime.operator import Function, Operator
from neve.runtime.rules import ceil_div

_SIDES = ("x", "w_up", "w_down")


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
        batch_invariant: holds in any case: a token's bits do not depend on the others.
    """
    parts, encodings = operand.parts_of(x, w_up, w_down)
    given = [*parts, weights, ids, up_bias, down_bias, expert_map, out]
    result: Tensor = _OPERATOR.run(given, (encodings, activation, interleaved, limit))[-1]
    return result


class _Call(NamedTuple):
    x: Operand
    up: Operand
    down: Operand
    weights: Tensor
    ids: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    expert_map: Tensor | None
    out: Tensor
    kind: int
    interleaved: bool
    limit: float

    @classmethod
    def of(cls, arguments: tuple[Any, ...]) -> "_Call":
        return cls(*operand.split_arguments(arguments, len(_SIDES), 6))

    @property
    def hidden_block(self) -> int | None:
        """If x is in 8 bits that `w_down` meets as they are, so is the activation: in blocks so wide."""
        if not is_native(self.x, self.down):
            return None
        return min(self.x.columns, self.down.depth) if self.x.scales_blocks else self.down.depth


def _reference(*arguments: Any) -> None:
    call = _Call.of(arguments)
    dtype, exact = call.out.dtype, torch.promote_types(call.out.dtype, torch.float32)
    x, local = call.x.values(exact), local_experts(call.ids, call.expert_map, len(call.up.data))
    results = torch.zeros(*local.shape, call.out.shape[1], dtype=exact)
    for expert in local[local >= 0].unique().tolist():
        token, choice = torch.where(local == expert)
        sums = operand.multiply(x[token], call.up, expert, call.up_bias)
        hidden = activate(sums, None, call.kind, True, call.interleaved, call.limit).to(dtype)
        if block := call.hidden_block:
            codes, scales, _ = quant_reference.quantize(
                hidden, None, call.x.code, 1, block, torch.float32, False, False
            )
            hidden = Operand(codes, scales, code=call.x.code, columns=block).values(exact)
        own = operand.multiply(hidden.to(exact), call.down, expert, call.down_bias).to(dtype)
        results[token, choice] = own.to(exact) * call.weights[token, choice, None].to(exact)
    call.out.copy_(functools.reduce(torch.add, results.unbind(1)))


def _quantized(hidden: Tensor, code: int, block: int) -> Operand:
    rows, width = hidden.shape
    codes = hidden.new_empty((rows, width * CODES[code].bits // 8), dtype=getattr(torch, CODES[code].dtype))
    scales = hidden.new_empty((ceil_div(width, block), 4 * ceil_div(rows, 4)), dtype=torch.float32).T[:rows]
    find_quantizer(hidden, False, scales, None, 1)(hidden, None, codes, scales, None, code, 1, block, False, False, 0.0)
    return Operand(codes, scales, code=code, columns=block)


def _find(*arguments: Any) -> Function:
    call = _Call.of(arguments)
    if call.out.numel() == 0:
        return lambda *_: None
    (tokens, top_k), experts, width = call.ids.shape, len(call.up.data), call.down.depth
    dtype, block, slots = call.out.dtype, call.hidden_block, tokens * top_k
    like_hidden = Operand(call.out.new_empty(0, width))
    if block:
        codes = call.x.data.new_empty(0, width * CODES[call.x.code].bits // 8)
        like_hidden = Operand(codes, code=call.x.code, columns=block)
    first = GroupedProduct(call.x, call.up, dtype, slots, experts, gating=INTERLEAVED if call.interleaved else HALVES)
    second = GroupedProduct(like_hidden, call.down, dtype, slots, experts)
    add_up = find_launch(MOE_SUM, call.out.get_device(), dtype=tensors.dtype_name(call.out)).function
    gating = Finish(activation=call.kind, limit=call.limit)

    def run(*arguments: Any) -> None:
        x, up, down, weights, ids, up_bias, down_bias, expert_map, out, *_ = _Call.of(arguments)
        if tokens == 1 and expert_map is None:  # Its choices are segments as they stand.
            rows = Rows(weight_ids=ids[0])
        else:
            order, offsets = sort_on_gpu(ids, expert_map, experts)
            rows = Rows(offsets, order=order)
        hidden, results = out.new_empty(slots, width), out.new_empty(tokens, top_k, out.shape[1])
        first(x, up, up_bias, hidden, rows._replace(slots_per_token=top_k), gating)
        activated = _quantized(hidden, x.code, block) if block else Operand(hidden)
        second(activated, down, down_bias, results.view(slots, -1), rows, Finish(scatters=True))
        add_up(results, weights, ids, expert_map, out, experts)

    return run


_OPERATOR = Operator(
    "moe",
    inputs=(*operand.tensor_names(*_SIDES), "weights", "ids", "up_bias", "down_bias", "expert_map"),
    outputs=("out",),
    required=(*_SIDES, "weights", "ids"),
    strided=(*(f"{side}.scale" for side in _SIDES), "weights", "ids", "up_bias", "down_bias", "expert_map"),
    constants=f"{operand.schema(*_SIDES)}, int kind, bool interleaved, float limit",
    plan=rules.plan_moe,
    reference=_reference,
    find=_find,
)
