"""Inputs for the matrix products' suites, and neve's and the peers' calls on them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import neve
from neve.bench.gemm_cases import GemmCase, Side
from neve.bench.timing import Call
from neve.ops.quant.formats import MIDDLE_ZERO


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
    if side.format == "int4":
        return dataclasses.replace(drawn, zeros=torch.randint_like(drawn.scale, 6, 11, dtype=torch.uint8))
    return drawn


def _adapter(of_one: Callable[[Any, Any], Call]) -> Callable[[Inputs], Call]:
    def adapter(inputs: Inputs) -> Call:
        calls = [of_one(x, w) for x, w in inputs.operands]
        return lambda: [call() for call in calls][-1]

    return adapter


@_adapter
def neve_call(x: Any, w: Any) -> Call:
    packed = w if isinstance(w, Tensor) else neve.pack_weight(w)
    return lambda: neve.linear(x, packed)


@_adapter
def cublas_call(x: Any, w: Any) -> Call:
    """Multiplies in bfloat16, on tensors that were dequantised beforehand."""
    left, right = (side if isinstance(side, Tensor) else neve.dequantize(side) for side in (x, w))
    return lambda: F.linear(left, right)


@_adapter
def torch_8_bit_call(x: neve.Quantized, w: neve.Quantized) -> Call:
    if x.format == "int8":
        return lambda: torch._int_mm(x.data, w.data.T)
    x_scale, w_scale = x.scale, w.scale.T if w.block else w.scale
    if x.block == (1, -1):
        x_scale = x_scale.flatten()[:, None]
    return lambda: torch._scaled_mm(x.data, w.data.T, x_scale, w_scale, out_dtype=torch.bfloat16)


@_adapter
def torch_int4_call(x: Tensor, w: Any) -> Call:
    packed = torch._convert_weight_to_int4pack(w.data << 4 | w.data >> 4, 8)
    offsets = (MIDDLE_ZERO - w.zeros.float()) * w.scale
    scales = torch.stack([w.scale.T, offsets.T], -1).bfloat16()
    return lambda: torch._weight_int4pack_mm(x, packed, w.block[1], scales)


@_adapter
def deepgemm_call(x: neve.Quantized, w: neve.Quantized) -> Call:
    import deep_gemm

    scale = deep_gemm.get_mn_major_tma_aligned_tensor(x.scale)
    out = x.data.new_empty((x.shape[0], w.shape[0]), dtype=torch.bfloat16)

    def call() -> Tensor:
        deep_gemm.fp8_gemm_nt((x.data, scale), (w.data, w.scale), out)
        return out

    return call
