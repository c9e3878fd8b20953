"""Row operators, whose result is rounded or quantised by one output stage."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from neve.build.kernel import Kernel, Variant
from neve.ops.quant import formats, reference, rules
from neve.ops.quant.kernels import QUANTIZE
from neve.ops.quant.quantized import Quantized
from neve.runtime import tensors
from neve.runtime.launch import find_launch
from neve.runtime.operator import Function, Operator
from neve.runtime.rules import Arrays, Plan, as_choice

OUTPUTS = ("out", "out.scale", "out.global_scale")
_PLAIN_CONSTANTS = rules.plan_output({}, False, (), "", None).constants
_BLOCKS_PER_SM = 8


class PlainOptions(TypedDict, total=False):
    quant: None
    out: Tensor | None


class QuantOptions(TypedDict, total=False):
    quant_block: Sequence[int] | None
    quant_scale: float | Tensor | None
    out: Quantized | None


def run_quantized(
    operator: Operator, given: list[Any], options: tuple[Any, ...], names: tuple[str, str, str], format: Any,
    block: Any, scale: Any, out: Any, layout: Any = None, pow2: bool = False,
) -> Quantized:  # fmt: skip
    """`given` lacks only the outputs. `names` are what the caller knows the format, the block and the scale by."""
    format = as_choice(names[0], format, formats.FORMATS)
    block = formats.as_block(names[1], block, format)
    outputs: list[Any] = [None] * len(OUTPUTS)
    if out is not None:
        if not isinstance(out, Quantized):
            raise TypeError(f"out must be a Quantized, not {type(out).__name__}")
        if (out.format, out.block) != (format, block) or layout not in (None, "row", out.scale_layout):
            raise ValueError(
                f"out is {out.format} in blocks of {out.block}, with scales in the {out.scale_layout} layout; "
                f"the result is {format} in blocks of {block}" + f", in the {layout} layout" * (layout is not None)
            )
        if out.packing or out.zeros is not None:
            raise ValueError("out must not be packed or have zeros, as the result has neither")
        if out.holds_copies:
            raise TypeError("out.scale must be float32, to be written in place")
        if format == "nvfp4" and out.global_scale is None:
            raise ValueError("out.global_scale must be a tensor, as the result has one")
        outputs, layout = [out.data, out.scale, out.global_scale], out.scale_layout
    layout = formats.as_scale_layout("row" if layout is None else layout, format)
    constant = None if isinstance(scale, Tensor) else scale
    request = rules.Request(format, block, layout, bool(pow2), names[2], constant)
    data, scales, global_scale = operator.run([*given, *outputs], (request, *options))[-3:]
    if isinstance(out, Quantized):
        return out
    return Quantized(
        data, scales, format=format, block=block, global_scale=global_scale, scale_layout=layout, dtype=given[0].dtype
    )


def find_quantizer(x: Tensor, static: bool, scale: Tensor, global_scale: Tensor | None, block_rows: int) -> Function:
    """The quantiser for such tensors, with its scratch if it must find a scale for the whole of x."""
    function, sm_count = find_launch(QUANTIZE, x.get_device(), dtype=tensors.dtype_name(x))
    searches = not static and (scale.dim() == 0 or global_scale is not None or scale.numel() == 1 < block_rows)

    def quantize(x: Tensor, given: Any, out: Tensor, scale: Tensor, global_scale: Any, *constants: Any) -> None:
        magnitudes = x.new_empty(_BLOCKS_PER_SM * sm_count, dtype=torch.float32) if searches else None
        function(x, given, out, scale, global_scale, magnitudes, *constants)

    return quantize


class RowOperator:
    """An `Operator` whose kernel is a source for the row loop. Its first tensor is x.

    Args:
        plan: returns the result's shape, and the source's constants.
        reference: takes the source's tensors and constants, and returns the result before it is rounded.
        variant: takes the source's inputs, and returns its constants beside the dtype.
    """

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        *,
        inputs: Sequence[str],
        updated: Sequence[str] = (),
        required: Sequence[str] = ("x",),
        constants: str,
        plan: Callable[..., tuple[Sequence[int], tuple[Any, ...]]],
        reference: Callable[..., Tensor],
        variant: Callable[..., Variant] = lambda *_: {},
    ) -> None:
        self._kernel, self._source_plan, self._source_reference, self._variant = kernel, plan, reference, variant
        self._inputs, self._updated = len(inputs), len(updated)
        self._operator = Operator(
            name,
            inputs=(*inputs, "quant_scale"),
            updated=updated,
            outputs=OUTPUTS,
            required=required,
            strided=("quant_scale", "out.scale"),
            constants=f"{constants}, {rules.OUTPUT_CONSTANTS}",
            plan=self._plan,
            reference=self._reference,
            find=self._find,
        )

    def run(
        self, inputs: tuple[Any, ...], updated: tuple[Any, ...], options: tuple[Any, ...], quant: str | None,
        quant_block: Sequence[int] | None, quant_scale: float | Tensor | None, out: Tensor | Quantized | None,
    ) -> Tensor | Quantized:  # fmt: skip
        if quant is not None:
            given = [*inputs, quant_scale if isinstance(quant_scale, Tensor) else None, *updated]
            names = "quant", "quant_block", "quant_scale"
            return run_quantized(self._operator, given, options, names, quant, quant_block, quant_scale, out)
        if quant_block is not None or quant_scale is not None:
            raise ValueError("quant_block and quant_scale need quant, a format such as 'fp8'")
        result: Tensor = self._operator.run([*inputs, None, *updated, out, None, None], (None, *options))[-3]
        return result

    def _plan(self, arrays: Arrays, kernel: bool, request: rules.Request | None, *options: Any) -> Plan:
        shape, own = self._source_plan(arrays, kernel, *options)
        outputs, constants = rules.plan_output(arrays, kernel, shape, arrays["x"].dtype, request)
        return Plan(outputs, (*own, *constants))

    def _split(self, arguments: Sequence[Any], updated: int) -> tuple[Any, ...]:
        """The inputs, the static scale, the updated tensors, the outputs, and the two sets of constants."""
        first_output = self._inputs + 1 + updated
        first_constant, own_end = first_output + len(OUTPUTS), len(arguments) - len(_PLAIN_CONSTANTS)
        return (
            arguments[: self._inputs], arguments[self._inputs], arguments[self._inputs + 1 : first_output],
            arguments[first_output:first_constant], arguments[first_constant:own_end], arguments[own_end:],
        )  # fmt: skip

    def _reference(self, *arguments: Any) -> None:
        inputs, given, updated, outputs, own, constants = self._split(arguments, self._updated)
        reference.write_output(self._source_reference(*inputs, *updated, *own), given, *outputs, *constants)

    def _find(self, *arguments: Any) -> Function:
        inputs, given, updated, (out, scale, global_scale), _, constants = self._split(arguments, self._updated)
        x, (code, block_rows, block_columns, _, _, given_constant) = inputs[0], constants
        shape = (*out.shape[:-1], out.shape[-1] * 8 // formats.CODES[code].bits)
        static = given is not None or given_constant != 0
        fused = scale is not None and rules.fuses(
            code, tensors.dtype_name(scale), scale.dim() == 0, static, block_rows, block_columns, shape[-1]
        )
        variant = {"dtype": tensors.dtype_name(x), **self._variant(*inputs, *updated), "quantized": int(fused)}
        function = find_launch(self._kernel, x.get_device(), **variant).function
        if fused or scale is None:
            return function
        quantize = find_quantizer(x, static, scale, global_scale, block_rows)

        def in_two_steps(*arguments: Any) -> None:
            inputs, given, updated, outputs, own, constants = self._split(arguments, 2 * self._updated)
            rounded = inputs[0].new_empty(shape)
            function(*inputs, None, *updated, rounded, None, None, *own, *_PLAIN_CONSTANTS)
            quantize(rounded, given, *outputs, *constants)

        return in_two_steps
