"""Dequantises an AWQ weight in its checkpoint's own layout."""

from typing import Generic, NamedTuple

from torch import Tensor

from neve.build.own import HALF
from neve.ops.extras.kernels import AWQ_DEQUANTIZE
from neve.ops.quant.checkpoints import AWQ_NIBBLES, unpack_words
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs, check_axes, check_dtype, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Output, Rows
from neve.runtime.row_checks import check_row_shape
from neve.runtime.steps import Steps


def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """`(code - zero) * scale` as `[K, N]`, from int32 `[K, N / 8]`, `[groups, N]` and int32 `[groups, N / 8]`."""
    result: Tensor = _OPERATOR(AwqDequantize(qweight, scales, qzeros))[0]
    return result


class AwqDequantize(NamedTuple, Generic[A]):
    qweight: Rows[A]
    scales: Rows[A]
    qzeros: Rows[A]
    out: Output[A] = None


def _check(call: AwqDequantize[Array], on_gpu: bool) -> Outputs:
    qweight, scales, qzeros, _ = call
    check_axes(qweight, "K", "N / 8")
    check_axes(scales, "groups", "N")
    for array, dtypes in ((qweight, ["int32"]), (scales, HALF), (qzeros, ["int32"])):
        check_dtype(array, dtypes)
    (height, words), groups = qweight.shape, scales.shape[0]
    if groups == 0 or height % groups != 0:
        raise ValueError(f"the {height} rows of qweight must divide evenly among the {groups} rows of scales")
    check_shape(scales, [groups, 8 * words], "eight columns for each word of qweight")
    check_shape(qzeros, [groups, words], "the groups of scales, and the words of qweight")
    check_row_shape("qweight", (height, 8 * words), on_gpu)
    return {"out": Allocation((height, 8 * words), scales.dtype)}


def awq_values(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """The reference's result before it is rounded."""
    codes, zeros = (unpack_words(words, AWQ_NIBBLES).int() for words in (qweight, qzeros))
    in_groups = codes.unflatten(0, (len(scales), len(codes) // len(scales)))
    values: Tensor = (in_groups - zeros[:, None]) * scales[:, None].float()
    return values.flatten(0, 1)


def _reference(call: AwqDequantize[Tensor]) -> None:
    call.out.copy_(awq_values(call.qweight, call.scales, call.qzeros))


def _steps(call: AwqDequantize[Array], steps: Steps) -> None:
    variant = {"dtype": call.scales.dtype}
    steps.launch(AWQ_DEQUANTIZE, variant, weights=call.qweight, scales=call.scales, zeros=call.qzeros, out=call.out)


_OPERATOR = Operator("awq_dequantize", AwqDequantize, check=_check, reference=_reference, steps=_steps)
