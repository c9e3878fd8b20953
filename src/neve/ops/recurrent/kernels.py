"""The recurrent layers' kernels and their variants."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, HOPPER, SERVED_FLOATS, OwnKernel, multiplies_bfloat16

_HERE = Path(__file__).parent
_DTYPES: list[Variant] = [{"dtype": dtype} for dtype in SERVED_FLOATS]
KEY_DIMS = (128, 256)


def recurrence_variant(dtype: str, rule: str, key_dim: int) -> Variant:
    """The tensor cores take 16 bits, and the chunks' consumers have no registers for wider keys."""
    chunked = dtype in HALF and key_dim == KEY_DIMS[0]
    features = {"corrects": int(rule != "scan"), "channel_decays": int(rule == "channel_delta")}
    return {"dtype": dtype, **features, "key_dim": key_dim, "chunked": int(chunked)}


def conv_delta_variant(dtype: str) -> Variant:
    return {"dtype": dtype, "corrects": 1, "channel_decays": 0, "key_dim": KEY_DIMS[0]}


RECURRENCE = OwnKernel(
    _HERE / "recurrence.cu",
    [
        recurrence_variant(dtype, rule, key_dim)
        for dtype in SERVED_FLOATS
        for rule in ("delta", "channel_delta", "scan")
        for key_dim in KEY_DIMS
    ],
    unfit_for_turing=lambda variant: multiplies_bfloat16(variant) if variant["chunked"] else None,
)
CONV_DELTA_RULE = OwnKernel(_HERE / "conv_delta_rule.cu", map(conv_delta_variant, HALF), HOPPER)
CAUSAL_CONV = OwnKernel(_HERE / "causal_conv.cu", _DTYPES)
GATED_RMS_NORM = OwnKernel(
    _HERE / "gated_rms_norm.cu", [{**dtype, "quantized": quantized} for dtype in _DTYPES for quantized in (0, 1)]
)
LIGHTNING_ATTENTION = OwnKernel(_HERE / "lightning_attention.cu", _DTYPES)

SAMPLES: tuple[tuple[Kernel, Variant], ...] = (
    (RECURRENCE, recurrence_variant("bfloat16", "delta", 128)),
    (RECURRENCE, recurrence_variant("bfloat16", "channel_delta", 128)),
    (CONV_DELTA_RULE, conv_delta_variant("bfloat16")),
    (CAUSAL_CONV, {"dtype": "bfloat16"}),
    (GATED_RMS_NORM, {"dtype": "bfloat16", "quantized": 0}),
    (LIGHTNING_ATTENTION, {"dtype": "bfloat16"}),
)
