"""The row operators in FlashInfer, and their references under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neve.bench.row_cases import HEAD_DIM, RowCase
from neve.bench.rows import PAGE_SIZE, Inputs
from neve.bench.timing import Call, compiled_for
from neve.ops.extras.awq_dequantize import awq_values
from neve.ops.extras.gate_heads import gated_heads
from neve.ops.quant import formats
from neve.ops.quant import reference as quant_reference
from neve.ops.rows.activation import activate
from neve.ops.rows.rms_norm import normalize
from neve.ops.rows.rms_norm_rope import normalize_and_rotate
from neve.ops.rows.rotation import rotate

Results = tuple[Any, ...]


def flashinfer_serves(case: RowCase) -> bool:
    if case.operator == "activation":
        return case.options == {"kind": "silu", "gated": True} and case.width % 8 == 0
    is_norm = case.operator in ("rms_norm", "add_rms_norm_") and case.operands == ("weight",)
    return (is_norm and "quant" not in case.options) or case.operator.startswith("rope")


def flashinfer_call(inputs: Inputs) -> Call:
    import flashinfer

    given, operator = inputs.arguments, inputs.case.operator
    if operator == "rms_norm":
        return lambda: flashinfer.norm.rmsnorm(given["x"], given["weight"])
    if operator == "activation":
        return lambda: flashinfer.activation.silu_and_mul(given["x"])
    if operator == "add_rms_norm_":
        return lambda: flashinfer.norm.fused_add_rmsnorm(given["x"], given["residual"], given["weight"]) or given["x"]

    q, k, positions = given["q"], given["k"], given["positions"].int()
    pages = torch.arange(len(q) // PAGE_SIZE, dtype=torch.int32, device=q.device)
    one_request = torch.zeros_like(positions), positions
    page_list = pages, pages.new_tensor([0, len(pages)]), pages.new_tensor([PAGE_SIZE])

    def separate_calls() -> Any:
        for x, name in ((q, "q_weight"), (k, "k_weight")):
            if name in given:
                flashinfer.norm.rmsnorm(x, given[name], out=x)
        flashinfer.rope.apply_rope_with_cos_sin_cache_inplace(
            positions, q.flatten(1), k.flatten(1), HEAD_DIM, inputs.table
        )
        if operator == "rope_":
            return k
        caches = given["k_cache"], given["v_cache"]
        rows = k.to(caches[0].dtype), given["v"].to(caches[1].dtype)
        flashinfer.page.append_paged_kv_cache(*rows, *one_request, caches, *page_list)
        return caches[0]

    return separate_calls


def compiled_call(inputs: Inputs) -> Call:
    """Results that neve writes in place are returned, as a copy into an input could cost another pass."""
    compiled = compiled_for(inputs.case.name, _REFERENCES[inputs.case.operator])
    return lambda: compiled(**inputs.arguments)[0]


def _quantize(x: Tensor, format: str, block: Any = None, scale: Any = None, scale_layout: str = "row") -> Results:
    (code, dtype, _), block = formats.FORMATS[format], formats.as_block("block", block, format)
    given = None if scale is None else x.new_full((), scale, dtype=torch.float32)
    sides = formats.block_sides(x.shape, block, False)
    codes, scales, _ = quant_reference.quantize(x, given, code, *sides, getattr(torch, dtype), block is None, False)
    return codes, quant_reference.swizzle(scales) if scale_layout == "swizzled" else scales


def _output(values: Tensor, quant: Any = None, quant_block: Any = None, quant_scale: Any = None) -> Results:
    return (values.bfloat16(),) if quant is None else _quantize(values, quant, quant_block, quant_scale)


def _norm(x: Tensor, residual: Any = None, gate: Any = None, **arguments: Any) -> Results:
    output = {name: value for name, value in arguments.items() if name.startswith("quant")}
    inputs = {name: value for name, value in arguments.items() if name not in output}
    if residual is None:
        return _output(normalize(x, **inputs), **output)
    sums = residual.float() + (x if gate is None else x.float() * gate)
    return *_output(normalize(sums, **inputs), **output), sums.bfloat16()


def _layer_norm(
    x: Tensor, scale: Tensor, shift: Tensor, residual: Any = None, gate: Any = None, **output: Any
) -> Results:
    sums = x.float() if residual is None else residual.float() + x.float() * gate
    results = _output(normalize(sums - sums.mean(-1, keepdim=True), eps=1e-5, scale=scale, shift=shift), **output)
    return results if residual is None else (*results, sums.bfloat16())


def _norm_rope(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, **output: Any
) -> Results:
    return _output(normalize_and_rotate(x, weight, cos, sin, interleaved=interleaved), **output)


def _activation(
    x: Tensor, kind: str, gated: bool = False, interleaved: bool = False, limit: float | None = None, **output: Any
) -> Results:
    return _output(activate(x, kind, gated, interleaved, limit), **output)


def _gate_heads(x: Tensor, gate_logits: Tensor, **output: Any) -> Results:
    return _output(gated_heads(x, gate_logits), **output)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, **rest: Any) -> Results:
    def turned(x: Tensor, weight: Any) -> Tensor:
        x = x.float() if weight is None else normalize(x, weight)
        return rotate(x, cos[positions, None], sin[positions, None], False).bfloat16()

    q, k = turned(q, rest.get("q_weight")), turned(k, rest.get("k_weight"))
    if "slots" not in rest:
        return k, q
    page, row = rest["slots"] // PAGE_SIZE, rest["slots"] % PAGE_SIZE
    for cache, rows in ((rest["k_cache"], k), (rest["v_cache"], rest["v"])):
        cache[page, row] = rows.to(cache.dtype)
    return rest["k_cache"], q, k


def _dequantize(x: Any) -> Results:
    code, sides = formats.FORMATS[x.format].code, formats.block_sides(x.shape, x.block, False)
    return (quant_reference.dequantize(x.data, x.scale, None, x.global_scale, torch.bfloat16, code, *sides),)


def _awq(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Results:
    return (awq_values(qweight, scales, qzeros).to(scales.dtype),)


def _packbits(x: Tensor) -> Results:
    shifts = torch.arange(7, -1, -1, device=x.device, dtype=torch.uint8)
    return ((x.view(-1, 8).to(torch.uint8) << shifts).sum(1, dtype=torch.uint8),)


_REFERENCES: dict[str, Callable[..., Results]] = {
    "rms_norm": _norm,
    "add_rms_norm_": _norm,
    "layer_norm": _layer_norm,
    "add_layer_norm_": _layer_norm,
    "rms_norm_rope": _norm_rope,
    "activation": _activation,
    "gate_heads": _gate_heads,
    "rope_": _rope,
    "rope_append_kv_": _rope,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "awq_dequantize": _awq,
    "pack_fp6": lambda x: (quant_reference.pack_fp6(x),),
    "unpack_fp6": lambda x: (quant_reference.unpack_fp6(x),),
    "packbits": _packbits,
}
