"""Inputs for the row operators' suites, and neve's calls on them."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import neve
from neve.bench.row_cases import HEAD_DIM, KV_HEADS, Q_HEADS, RowCase
from neve.bench.timing import Call
from neve.ops.extras.awq_dequantize import awq_dequantize
from neve.ops.extras.fp6 import pack_fp6, unpack_fp6
from neve.ops.extras.gate_heads import gate_heads
from neve.ops.extras.packbits import packbits

PAGE_SIZE = 16
_AWQ_GROUP = 128
_EXTRAS = {extra.__name__: extra for extra in (awq_dequantize, gate_heads, pack_fp6, packbits, unpack_fp6)}


@dataclass(frozen=True)
class Inputs:
    case: RowCase
    arguments: dict[str, Any]
    """The arguments of neve's operator."""
    table: Tensor | None = None
    """The table of which `cos` and `sin` are the halves."""


def draw_inputs(case: RowCase, device: str = "cuda") -> Inputs:
    """Random bfloat16 values. A gate, a scale and a shift are the same for all tokens."""
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    randint = functools.partial(torch.randint, device=device)
    tokens, width, options = case.tokens, case.width, dict(case.options)
    if case.operator in ("rope_", "rope_append_kv_"):
        return _draw_heads(case, device)
    x: Any = randn(tokens, width * (2 if options.get("gated") else 1))
    if options.pop("per_head", False):
        x, width = randn(tokens, Q_HEADS + 2 * KV_HEADS, HEAD_DIM)[:, :Q_HEADS], HEAD_DIM
    arguments = {"x": x, **{name: randn(width) for name in case.operands}, **options}
    if case.operator in ("add_rms_norm_", "add_layer_norm_"):
        arguments["residual"] = randn(tokens, width)
    elif case.operator == "rms_norm_rope":
        angles = randn(tokens, width) if options.get("interleaved") else randn(tokens, width // HEAD_DIM, HEAD_DIM // 2)
        arguments |= {"cos": angles.cos(), "sin": angles.sin()}
    elif case.operator == "gate_heads":
        arguments["gate_logits"] = randn(tokens, width // HEAD_DIM)
    elif case.operator == "dequantize":
        arguments = {"x": neve.quantize(x, **options)}
    elif case.operator == "awq_dequantize":
        qweight, qzeros = (
            randint(2**31, (rows, width // 8), dtype=torch.int32) for rows in (tokens, tokens // _AWQ_GROUP)
        )
        arguments = {"qweight": qweight, "scales": randn(len(qzeros), width), "qzeros": qzeros}
    elif case.operator in ("pack_fp6", "unpack_fp6"):
        arguments = {
            "x": randint(256, (tokens, width if case.operator == "pack_fp6" else width // 4 * 3), dtype=torch.uint8)
        }
    elif case.operator == "packbits":
        arguments = {"x": x.flatten() > 0}
    return Inputs(case, arguments)


def _draw_heads(case: RowCase, device: str) -> Inputs:
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    angles = randn(case.tokens, HEAD_DIM // 2).float()
    table = torch.cat([angles.cos(), angles.sin()], 1)
    arguments: dict[str, Any] = dict(zip(("cos", "sin"), table.chunk(2, 1), strict=True))
    arguments["positions"] = torch.arange(case.tokens, device=device)
    heads = {"q": Q_HEADS, "k": KV_HEADS, "v": KV_HEADS}
    if case.operator == "rope_":
        return Inputs(case, arguments | {name: randn(case.tokens, heads[name], HEAD_DIM) for name in "qk"}, table)
    fused = randn(case.tokens, sum(heads.values()), HEAD_DIM)
    arguments |= zip(heads, fused.split(list(heads.values()), 1), strict=True)
    pages, dtype = case.tokens // PAGE_SIZE, torch.float8_e4m3fn if case.options.get("fp8") else torch.bfloat16
    arguments |= {name: randn(pages, PAGE_SIZE, KV_HEADS, HEAD_DIM).to(dtype) for name in ("k_cache", "v_cache")}
    arguments["slots"] = torch.arange(case.tokens, device=device)
    return Inputs(case, arguments | {name: randn(HEAD_DIM) for name in case.operands}, table)


def neve_call(inputs: Inputs) -> Call:
    """The call returns what the peers' results are compared with: the result, its codes, or the keys."""
    name, arguments = inputs.case.operator, inputs.arguments
    operator: Any = _EXTRAS.get(name) or getattr(neve, name)

    def call() -> Tensor:
        result = operator(**arguments)
        if result is None:
            result = arguments.get("k_cache", arguments["k"])
        return result.data if isinstance(result, neve.Quantized) else result

    return call
