"""Repackings that only the peers' interfaces need."""

from typing import Any

import torch
from torch import Tensor

from neve.build.own import HALF
from neve.ops.quant import reference
from neve.ops.quant.checkpoints import AWQ_NIBBLES, unpack_words
from neve.ops.quant.kernels import AWQ_DEQUANTIZE, PACKBITS, REPACK_FP6
from neve.runtime import rows, tensors
from neve.runtime.launch import find_launch, only_variant
from neve.runtime.operator import Function, Operator
from neve.runtime.rules import (
    INDICES,
    Allocation,
    Arrays,
    Plan,
    as_choice,
    ceil_div,
    check_axes,
    check_dtype,
    check_shape,
)


def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """`(code - zero) * scale` as `[K, N]`, from int32 `[K, N / 8]`, `[groups, N]` and int32 `[groups, N / 8]`."""
    result: Tensor = _AWQ.run([qweight, scales, qzeros, None])[-1]
    return result


def pack_fp6(x: Tensor) -> Tensor:
    """Keeps the sign and the five low bits of each FP8 code, and packs four of those into three bytes."""
    result: Tensor = _FP6.run([x, None], (True,))[-1]
    return result


def unpack_fp6(x: Tensor) -> Tensor:
    """The FP8 codes, as uint8."""
    result: Tensor = _FP6.run([x, None], (False,))[-1]
    return result


def packbits(
    x: Tensor,
    *,
    bitorder: str = "big",
    offsets: Tensor | None = None,
    out_offsets: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Packs a vector of bools into bytes.

    With `offsets` and `out_offsets`, both `[segments + 1]` and rising, each segment starts at its byte of `out`.
    Offsets are clamped, and bytes of no segment are zeros.
    """
    result: Tensor = _PACKBITS.run([x, offsets, out_offsets, out], (bitorder,))[-1]
    return result


def _plan_awq(arrays: Arrays, kernel: bool) -> Plan:
    qweight, scales, qzeros = arrays["qweight"], arrays["scales"], arrays["qzeros"]
    check_axes(qweight, "K", "N / 8")
    check_axes(scales, "groups", "N")
    for array, dtypes in ((qweight, ["int32"]), (scales, HALF), (qzeros, ["int32"])):
        check_dtype(array, dtypes)
    (height, words), groups = qweight.shape, scales.shape[0]
    if groups == 0 or height % groups != 0:
        raise ValueError(f"the {height} rows of qweight must divide evenly among the {groups} rows of scales")
    check_shape(scales, [groups, 8 * words], "eight columns for each word of qweight")
    check_shape(qzeros, [groups, words], "the groups of scales, and the words of qweight")
    rows.check_row_shape(qweight._replace(shape=(height, 8 * words)), kernel)
    return Plan([Allocation((height, 8 * words), scales.dtype)], ())


def awq_reference(qweight: Tensor, scales: Tensor, qzeros: Tensor, out: Tensor) -> None:
    codes, zeros = (unpack_words(words, AWQ_NIBBLES).int() for words in (qweight, qzeros))
    in_groups = codes.unflatten(0, (len(scales), len(codes) // len(scales)))
    out.copy_(((in_groups - zeros[:, None]) * scales[:, None].float()).flatten(0, 1))


def _plan_fp6(arrays: Arrays, kernel: bool, packs: bool) -> Plan:
    x, (before, after) = arrays["x"], (8, 6) if packs else (6, 8)
    check_dtype(x, ["uint8", "float8_e4m3fn"] if packs else ["uint8"])
    rows.check_row_shape(x, kernel)
    if x.shape[-1] % before != 0:
        raise ValueError(f"the width of x must be a multiple of {before}, not {x.shape[-1]}")
    return Plan([Allocation((*x.shape[:-1], x.shape[-1] // before * after), "uint8")], (packs,))


def _fp6_reference(x: Tensor, out: Tensor, packs: bool) -> None:
    out.copy_(reference.pack_fp6(x.view(torch.uint8)) if packs else reference.unpack_fp6(x))


def _plan_packbits(arrays: Arrays, kernel: bool, bitorder: str) -> Plan:
    x, big_endian = arrays["x"], as_choice("bitorder", bitorder, ("big", "little")) == "big"
    check_dtype(x, ["bool", "uint8"])
    check_axes(x, "bits")
    if "offsets" not in arrays and "out_offsets" not in arrays:
        return Plan([Allocation((ceil_div(x.shape[0], 8),), "uint8")], (big_endian,))
    if not all(name in arrays for name in ("offsets", "out_offsets", "out")):
        raise ValueError("segments need all of offsets, out_offsets and out")
    check_axes(arrays["offsets"], "segments + 1")
    check_axes(arrays["out"], "bytes")
    for name in ("offsets", "out_offsets"):
        check_dtype(arrays[name], INDICES)
        check_shape(arrays[name], [max(arrays["offsets"].shape[0], 1)], "one more than there are segments")
    return Plan([Allocation(arrays["out"].shape, "uint8")], (big_endian,))


def _packbits_reference(x: Tensor, offsets: Any, out_offsets: Any, out: Tensor, big_endian: bool) -> None:
    starts = [0, len(x)] if offsets is None else offsets.clamp(0, len(x)).tolist()
    out_starts = [0, len(out)] if offsets is None else out_offsets.clamp(0, len(out)).tolist()
    bits = torch.zeros(8 * len(out), dtype=torch.bool)
    for i in range(len(starts) - 1):
        place, segment = bits[8 * out_starts[i] : 8 * out_starts[i + 1]], x[starts[i] : starts[i + 1]]
        place[: len(segment)] = segment[: len(place)] != 0
    weights = 1 << torch.arange(8)
    out.copy_((bits.view(-1, 8) * (weights.flip(0) if big_endian else weights)).sum(1))


def _find_awq(qweight: Tensor, scales: Tensor, *_: Any) -> Function:
    return find_launch(AWQ_DEQUANTIZE, scales.get_device(), dtype=tensors.dtype_name(scales)).function


_AWQ_INPUTS = ("qweight", "scales", "qzeros")
_AWQ = Operator(
    "awq_dequantize", inputs=_AWQ_INPUTS, outputs=("out",), required=_AWQ_INPUTS,
    plan=_plan_awq, reference=awq_reference, find=_find_awq,
)  # fmt: skip
_FP6 = Operator(
    "repack_fp6", inputs=("x",), outputs=("out",), required=("x",), constants="bool packs",
    plan=_plan_fp6, reference=_fp6_reference, find=only_variant(REPACK_FP6),
)  # fmt: skip
_PACKBITS = Operator(
    "packbits", inputs=("x", "offsets", "out_offsets"), outputs=("out",), required=("x",),
    strided=("offsets", "out_offsets"), constants="bool big_endian",
    plan=_plan_packbits, reference=_packbits_reference, find=only_variant(PACKBITS),
)  # fmt: skip
