"""Argument rules for the norms. Needs no framework."""

from collections.abc import Sequence
from typing import Any

from neve.runtime import rows
from neve.runtime.rules import Array, Arrays, as_float, check_dtype, check_shape


def plan_rms_norm(
    arrays: Arrays, kernel: bool, eps: float, weight_offset: float
) -> tuple[Sequence[int], tuple[Any, ...]]:
    x = arrays["x"]
    rows.check_float_rows(x, kernel)
    for name in ("weight", "gate", "scale", "shift"):
        if name in arrays:
            rows.check_operand_dtype(arrays[name], x)
    for name in ("gate", "scale", "shift"):
        if name in arrays:
            rows.check_broadcast(arrays[name], x, (x.shape[-1],))
    weight_offset = as_float("weight_offset", weight_offset)
    if "weight" in arrays:
        check_shape(arrays["weight"], x.shape[-1:], "the width of x")
    elif weight_offset != 0:
        raise ValueError("weight_offset is added to weight, which is None")
    if "residual" in arrays:
        rows.check_operand_dtype(arrays["residual"], x)
        check_shape(arrays["residual"], x.shape, "that of x")
    return x.shape, (as_float("eps", eps, low=0), weight_offset)


def plan_rms_norm_rope(
    arrays: Arrays, kernel: bool, eps: float, interleaved: bool
) -> tuple[Sequence[int], tuple[Any, ...]]:
    shape, (eps, _) = plan_rms_norm(arrays, kernel, eps, 0.0)
    _check_angles(arrays["x"], arrays["cos"], arrays["sin"], interleaved)
    return shape, (eps, bool(interleaved))


def _check_angles(x: Array, cos: Array, sin: Array, interleaved: bool) -> None:
    rows.check_operand_dtype(cos, x)
    width = x.shape[-1]
    if len(cos.shape) == len(x.shape) and interleaved and width % 2 == 0:
        rows.check_broadcast(cos, x, (width,))
    elif len(cos.shape) == len(x.shape) + 1 and cos.shape[-1] > 0 and width % (2 * cos.shape[-1]) == 0:
        heads = 1 if cos.shape[-2] == 1 else width // (2 * cos.shape[-1])
        rows.check_broadcast(cos, x, (heads, cos.shape[-1]))
    else:
        raise ValueError(
            f"for x of shape {list(x.shape)}, cos must be [{'*, ' * (len(x.shape) - 1)}heads or 1, head dim / 2], "
            f"or if interleaved have x's rank and even width; its shape is {list(cos.shape)}"
        )
    check_dtype(sin, [cos.dtype])
    check_shape(sin, cos.shape, "that of cos")
