"""Packs bools into bytes, as attention's packed masks have them."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.extras.kernels import PACKBITS
from neve.runtime.arrays import Allocation, Array, ceil_div
from neve.runtime.checks import INDICES, Outputs, as_choice, check_axes, check_dtype, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows, Strided
from neve.runtime.steps import Steps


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
    big_endian = as_choice("bitorder", bitorder, ("big", "little")) == "big"
    result: Tensor = _OPERATOR(Packbits(x, offsets, out_offsets, out, big_endian))[0]
    return result


class Packbits(NamedTuple, Generic[A]):
    x: Rows[A]
    offsets: Strided[A] | None
    out_offsets: Strided[A] | None
    out: Output[A]
    big_endian: bool


def _check(call: Packbits[Array], on_gpu: bool) -> Outputs:
    x, offsets, out_offsets, out, _ = call
    check_dtype(x, ["bool", "uint8"])
    check_axes(x, "bits")
    if offsets is None and out_offsets is None:
        return {"out": Allocation((ceil_div(x.shape[0], 8),), "uint8")}
    if offsets is None or out_offsets is None or out is None:
        raise ValueError("segments need all of offsets, out_offsets and out")
    check_axes(offsets, "segments + 1")
    check_axes(out, "bytes")
    for array in (offsets, out_offsets):
        check_dtype(array, INDICES)
        check_shape(array, [max(offsets.shape[0], 1)], "one more than there are segments")
    return {"out": Allocation(out.shape, "uint8")}


def _reference(call: Packbits[Tensor]) -> None:
    x, offsets, out_offsets, out, big_endian = call
    starts = [0, len(x)] if offsets is None else offsets.clamp(0, len(x)).tolist()
    out_starts = [0, len(out)] if out_offsets is None else out_offsets.clamp(0, len(out)).tolist()
    bits = torch.zeros(8 * len(out), dtype=torch.bool)
    for i in range(len(starts) - 1):
        place, segment = bits[8 * out_starts[i] : 8 * out_starts[i + 1]], x[starts[i] : starts[i + 1]]
        place[: len(segment)] = segment[: len(place)] != 0
    weights = 1 << torch.arange(8)
    out.copy_((bits.view(-1, 8) * (weights.flip(0) if big_endian else weights)).sum(1))


def _steps(call: Packbits[Array], steps: Steps) -> None:
    steps.launch(PACKBITS, {}, **call._asdict())


_OPERATOR = Operator("packbits", Packbits, check=_check, reference=_reference, steps=_steps)
