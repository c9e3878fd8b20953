"""Inputs for the suites of grouped products, experts and adapters, and neve's and torch's calls on them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import neve
from neve.bench.gemm import draw_operand
from neve.bench.moe_cases import MoeCase
from neve.bench.timing import Call, compiled_for


@dataclass(frozen=True)
class Inputs:
    case: MoeCase
    x: Any
    matrices: list[Any]
    weights: Tensor
    ids: Tensor


def draw_inputs(case: MoeCase) -> Inputs:
    shapes = [(case.width * (1 + (case.operator == "moe")), case.hidden), (case.hidden, case.width)]
    matrices = [
        draw_operand((case.experts, n, k), case.w, False, k**-0.5)
        for n, k in shapes[: 1 + (case.operator != "grouped_linear")]
    ]
    logits = torch.randn(case.tokens, case.experts, device="cuda") + case.skew * torch.randn(
        case.experts, device="cuda"
    )
    weights, ids = neve.moe_route(logits, case.top_k)
    return Inputs(case, draw_operand((case.tokens, case.hidden), case.x, True), matrices, weights, ids)


def _even_offsets(case: MoeCase) -> Tensor:
    return torch.arange(0, case.tokens + 1, case.tokens // case.experts, dtype=torch.int32, device="cuda")


def neve_call(inputs: Inputs) -> Call:
    x, matrices = inputs.x, [w if isinstance(w, Tensor) else neve.pack_weight(w) for w in inputs.matrices]
    if inputs.case.operator == "moe":
        return lambda: neve.moe(x, matrices[0], matrices[1], inputs.weights, inputs.ids)
    if inputs.case.operator == "grouped_linear":
        offsets = _even_offsets(inputs.case)
        return lambda: neve.grouped_linear(x, matrices[0], offsets)
    y, ids = torch.zeros_like(x), inputs.ids[:, 0]

    def call() -> Tensor:
        neve.lora_(y, x, matrices[0], matrices[1], ids)  # type: ignore[arg-type]
        return y

    return call


def _two_products(x: Tensor, first: Tensor, second: Tensor, weights: Tensor, ids: Tensor, y: Tensor | None) -> Tensor:
    """A layer of experts, or with `y` adapters that add to it."""
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(
        experts, torch.arange(len(first), dtype=ids.dtype, device=x.device), right=True, out_int32=True
    )
    hidden = torch._grouped_mm(x[order // ids.shape[1]], first.mT, ends)
    if y is None:
        gate, up = hidden.chunk(2, -1)
        hidden = F.silu(gate) * up
    results = torch._grouped_mm(hidden, second.mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    sums = (results[places].unflatten(0, ids.shape) * weights.to(x.dtype)[..., None]).sum(1)
    return sums if y is None else y.add_(sums)


def torch_call(inputs: Inputs) -> Call:
    """Runs in bfloat16 on tensors that were dequantised beforehand, and compiled where it is more than one GEMM."""
    x, *matrices = (
        operand if isinstance(operand, Tensor) else neve.dequantize(operand) for operand in (inputs.x, *inputs.matrices)
    )
    if inputs.case.operator == "grouped_linear":
        ends = _even_offsets(inputs.case)[1:]
        return lambda: torch._grouped_mm(x, matrices[0].mT, ends)
    compiled, y = (
        compiled_for(inputs.case.name, _two_products),
        torch.zeros_like(x) if inputs.case.operator == "lora_" else None,
    )
    return lambda: compiled(x, *matrices, inputs.weights, inputs.ids, y)
