"""The row operators' cases. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Q_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
_FEW, _MANY = 16, 16384


@dataclass(frozen=True)
class RowCase:
    name: str
    operator: str
    tokens: int
    width: int
    """The result's width."""
    bytes_per_element: float
    """The least that a call moves for each element of its result, scales and tables apart."""
    options: Mapping[str, Any] = field(default_factory=dict)
    operands: tuple[str, ...] = ()
    """The optional tensors."""
    input_sets: int | None = None
    after_plain_kernel: bool = False

    @property
    def bytes(self) -> int:
        return round(self.tokens * self.width * self.bytes_per_element)


def _cases(
    what: str, operator: str, size: float, *operands: str, width: int = 4096, few: bool = False, **options: Any
) -> list[RowCase]:
    counts = (_FEW, _MANY) if few else (_MANY,)
    return [
        RowCase(f"{what}, {tokens} x {width}", operator, tokens, width, size, options, operands) for tokens in counts
    ]


_QK, _QKV = (Q_HEADS + KV_HEADS) * HEAD_DIM, (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM
_SILU: dict[str, Any] = {"kind": "silu", "gated": True, "width": 14336}
_BY_TOKEN: dict[str, Any] = {"quant": "fp8", "quant_block": (1, -1)}
_BY_128: dict[str, Any] = {"quant": "fp8", "quant_block": (1, 128)}

SUITES = {
    "rows": (
        *_cases("rms_norm", "rms_norm", 4, "weight", few=True),
        *_cases("add + rms_norm", "add_rms_norm_", 8, "weight", few=True),
        *_cases("silu x mul", "activation", 6, few=True, **_SILU),
        *_cases("rope", "rope_", 4, width=_QK, few=True),
    ),
    "rows-fused": (
        *_cases("rope + append", "rope_append_kv_", 4 + 1 / 3, width=_QKV, few=True),
        *_cases(
            "norm + rope + FP8 append", "rope_append_kv_", 4, "q_weight", "k_weight", width=_QKV, few=True, fp8=True
        ),
        *_cases("rms_norm to FP8 by token", "rms_norm", 3, "weight", few=True, **_BY_TOKEN),
        *_cases("add + rms_norm to FP8 by 128", "add_rms_norm_", 7, "weight", width=7168, few=True, **_BY_128),
        *_cases("silu x mul to FP8 by 128", "activation", 5, few=True, **_SILU, **_BY_128),
        *_cases("silu x mul to FP8 by token", "activation", 5, **_SILU, **_BY_TOKEN),
        *_cases("rms_norm of each head", "rms_norm", 4, "weight", per_head=True),
        *_cases("scale and shift to FP8 by 128", "rms_norm", 3, "scale", "shift", **_BY_128),
        *_cases("gated residual", "add_rms_norm_", 8, "gate"),
        *_cases("norm + split rope", "rms_norm_rope", 6, "weight"),
        *_cases(
            "norm + interleaved rope to FP8",
            "rms_norm_rope",
            7,
            "weight",
            interleaved=True,
            quant="fp8",
            quant_scale=1.0,
        ),
        *_cases("gelu to FP8 by 128", "activation", 3, width=16384, kind="gelu_sigmoid", **_BY_128),
        *_cases("erf gelu x mul", "activation", 6, width=9216, kind="gelu", gated=True),
        *_cases("gpt-oss", "activation", 6, width=2880, kind="gpt_oss", gated=True, interleaved=True, limit=7.0),
        *_cases("head gates to FP8 by 128", "gate_heads", 3, **_BY_128),
    ),
    "rows-layer-norm": (
        *_cases("layer_norm, scale and shift", "layer_norm", 4, "scale", "shift", width=5120),
        *_cases("gated add + layer_norm", "add_layer_norm_", 8, "gate", "scale", "shift", width=5120),
        *_cases("layer_norm to FP8 by token", "layer_norm", 3, "scale", "shift", width=3072, **_BY_TOKEN),
    ),
    "rows-quant": (
        *_cases("FP8, static", "quantize", 3, format="fp8", scale=0.02),
        *_cases("FP8 by tensor", "quantize", 5, few=True, format="fp8"),
        *_cases("FP8 by token", "quantize", 3, few=True, format="fp8", block=(1, -1)),
        *_cases("INT8 by token", "quantize", 3, format="int8", block=(1, -1)),
        *_cases(
            "FP8 by 128, column scales", "quantize", 3, few=True, format="fp8", block=(1, 128), scale_layout="column"
        ),
        *_cases("FP8 by 128 x 128", "quantize", 3, format="fp8", block=(128, 128)),
        *_cases("NVFP4, swizzled", "quantize", 2.5, format="nvfp4", scale=0.002, scale_layout="swizzled"),
        *_cases("MXFP4", "quantize", 2.5, format="mxfp4"),
        *_cases("from FP8 by 128", "dequantize", 3, format="fp8", block=(1, 128)),
        *_cases("from NVFP4", "dequantize", 2.5, format="nvfp4"),
        *_cases("from AWQ", "awq_dequantize", 2.5),
        *_cases("FP6 pack", "pack_fp6", 1.75),
        *_cases("FP6 unpack", "unpack_fp6", 1.75),
        *_cases("packbits", "packbits", 1.125),
    ),
    "rows-shapes": (
        RowCase("rms_norm, 16 x 4096, after a plain kernel", "rms_norm", _FEW, 4096, 4, {}, ("weight",), None, True),
        RowCase("rms_norm, 512 x 7168", "rms_norm", 512, 7168, 4, {}, ("weight",)),
        RowCase("rms_norm, 2048 x 53248", "rms_norm", 2048, 53248, 4, {}, ("weight",)),
        *_cases("rms_norm", "rms_norm", 4, "weight", width=2880),
        *_cases("rms_norm", "rms_norm", 4, "weight", width=1001),
        *_cases("silu x mul", "activation", 6, **{**_SILU, "width": 768}),
        *_cases("silu x mul", "activation", 6, **{**_SILU, "width": 3420}),
    ),
}
