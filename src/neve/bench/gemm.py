"""Inputs for the matrix products' suites, and neve's calls on them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import neve
from neve.bench.gemm_cases import GemmCase, Side
from neve.bench.timing import Call


@dataclasses.dataclass(frozen=True)
class Inputs:
    case: GemmCase
    operands: list[tuple[Any, Any]]


def draw_inputs(case: GemmCase) -> Inputs:
    return Inputs(
        case,
        [(draw_operand((case.tokens, k), case.x, True), draw_operand((n, k), case.w, False)) for n, k in case.weights],
    )


def draw_operand(shape: tuple[int, ...], side: Side, is_x: bool, deviation: float = 1.0) -> Any:
    values = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, deviation)
    if side.format is None:
        return values
    drawn = neve.quantize(values, side.format, block=side.block, scale_layout="column" if is_x else "row")
    if side.format == "int8":  # torch's product applies no scales.
        drawn.scale.fill_(1)
    if side.format == "int4":  # Checkpoints use the code 0 too, and without it Humming takes a slower form.
        drawn.data[..., 0] = 0
    return drawn


def values_of(operand: Tensor | neve.Quantized) -> Tensor:
    return operand if isinstance(operand, Tensor) else neve.dequantize(operand)


def for_each_product(of_one: Callable[..., Call]) -> Callable[..., Call]:
    """Turns the call of one product into that of all a case's."""

    def adapter(inputs: Inputs, **options: Any) -> Call:
        calls = [of_one(x, w, **options) for x, w in inputs.operands]
        return lambda: [call() for call in calls][-1]

    return adapter


def prepared(w: Tensor | neve.Quantized, wider: Side | None = None) -> Tensor | neve.Quantized:
    """The weight as neve takes it, or the same values in a `wider` format."""
    if wider is not None:
        return neve.quantize(values_of(w), wider.format, block=wider.block) if wider.format else values_of(w)
    return w if isinstance(w, Tensor) else neve.pack_weight(w)


@for_each_product
def neve_call(x: Any, w: Any, wider: Side | None = None) -> Call:
    weight = prepared(w, wider)
    return lambda: neve.linear(x, weight)
