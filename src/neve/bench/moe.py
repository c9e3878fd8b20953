"""Inputs for the suites of grouped products, experts and adapters, and neve's calls on them."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import neve
from neve.bench.gemm import draw_operand, prepared
from neve.bench.gemm_cases import Side
from neve.bench.moe_cases import MoeCase
from neve.bench.timing import Call

GPT_OSS_LIMIT = 7.0


@dataclass(frozen=True)
class Inputs:
    case: MoeCase
    x: Any
    matrices: list[Any]
    biases: list[Tensor | None]
    weights: Tensor
    ids: Tensor


def draw_inputs(case: MoeCase) -> Inputs:
    logits = torch.randn(case.tokens, case.experts, device="cuda")
    weights, ids = neve.moe_route(logits + case.skew * torch.randn(case.experts, device="cuda"), case.top_k)
    is_layer = case.operator == "moe"
    x = draw_operand((case.tokens, case.hidden), Side() if is_layer else case.x, True)
    shapes = (case.width * (1 + is_layer), case.hidden), (case.hidden, case.width)
    # A layer's weights far exceed L2, so its sets of inputs share them and differ in their routing.
    draw = _draw_weights if is_layer else _draw_weights.__wrapped__
    matrices, biases = draw(case.experts, shapes[: 1 + (case.operator != "grouped_linear")], case.w, case.gpt_oss)
    return Inputs(case, x, matrices, biases, weights, ids)


@functools.lru_cache(maxsize=1)
def _draw_weights(
    experts: int, shapes: tuple[tuple[int, int], ...], side: Side, biased: bool
) -> tuple[list[Any], list[Tensor | None]]:
    matrices = [draw_operand((experts, n, k), side, False, k**-0.5) for n, k in shapes]
    return matrices, [draw_operand((experts, n), Side(), False, 0.25) if biased else None for n, _ in shapes]


def even_offsets(case: MoeCase) -> Tensor:
    return torch.arange(0, case.tokens + 1, case.tokens // case.experts, dtype=torch.int32, device="cuda")


# It has room for a layer's two weights in each of three formats.
_prepared = functools.lru_cache(maxsize=6)(prepared)


def neve_call(inputs: Inputs, wider: Side | None = None) -> Call:
    case, x, matrices = inputs.case, inputs.x, [_prepared(w, wider) for w in inputs.matrices]
    if case.operator == "moe":
        return _layer(inputs, *matrices)
    if case.operator == "grouped_linear":
        offsets, out = even_offsets(case), torch.empty(case.tokens, case.width, dtype=torch.bfloat16, device="cuda")
        return lambda: neve.grouped_linear(x, matrices[0], offsets, out=out)
    y, ids = torch.zeros_like(x), inputs.ids[:, 0]

    def call() -> Tensor:
        neve.lora_(y, x, matrices[0], matrices[1], ids)  # type: ignore[arg-type]
        return y

    return call


def _layer(inputs: Inputs, up: Any, down: Any) -> Call:
    format, block = inputs.case.x
    options: dict[str, Any] = {"up_bias": inputs.biases[0], "down_bias": inputs.biases[1]}
    if inputs.case.gpt_oss:
        options |= {"activation": "gpt_oss", "interleaved": True, "limit": GPT_OSS_LIMIT}

    def call() -> Tensor:
        x = neve.quantize(inputs.x, format, block=block) if format else inputs.x
        return neve.moe(x, up, down, inputs.weights, inputs.ids, **options)

    return call
