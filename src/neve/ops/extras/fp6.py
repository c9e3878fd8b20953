"""Between FP8 codes and the FP6 that is a part of them."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.quant import reference
from neve.ops.quant.kernels import REPACK_FP6
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs, check_dtype
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows
from neve.runtime.row_checks import check_row_shape
from neve.runtime.steps import Steps


def pack_fp6(x: Tensor) -> Tensor:
    """Keeps the sign and the five low bits of each FP8 code, and packs four of those into three bytes."""
    result: Tensor = _OPERATOR(RepackFp6(x, packs=True))[0]
    return result


def unpack_fp6(x: Tensor) -> Tensor:
    """Returns the FP8 codes, as uint8."""
    result: Tensor = _OPERATOR(RepackFp6(x, packs=False))[0]
    return result


class RepackFp6(NamedTuple, Generic[A]):
    x: Rows[A]
    packs: bool
    out: Output[A] = None


def _check(call: RepackFp6[Array], on_gpu: bool) -> Outputs:
    x, (before, after) = call.x, (8, 6) if call.packs else (6, 8)
    check_dtype(x, ["uint8", "float8_e4m3fn"] if call.packs else ["uint8"])
    check_row_shape("x", x.shape, on_gpu)
    if x.shape[-1] % before != 0:
        raise ValueError(f"the width of x must be a multiple of {before}, not {x.shape[-1]}")
    return {"out": Allocation((*x.shape[:-1], x.shape[-1] // before * after), "uint8")}


def _reference(call: RepackFp6[Tensor]) -> None:
    call.out.copy_(reference.pack_fp6(call.x.view(torch.uint8)) if call.packs else reference.unpack_fp6(call.x))


def _steps(call: RepackFp6[Array], steps: Steps) -> None:
    steps.launch(REPACK_FP6, {}, **call._asdict())


_OPERATOR = Operator("repack_fp6", RepackFp6, check=_check, reference=_reference, steps=_steps)
