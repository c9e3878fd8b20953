"""The result of `quantize` or of a row operator, which one output stage (rows/output.cuh) rounds or quantises."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.quant import formats, reference
from neve.ops.quant.formats import FORMATS, Block
from neve.ops.quant.kernels import QUANTIZE
from neve.ops.quant.operand import check_scalar
from neve.ops.quant.quantized import Quantized
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import FLOATS, SMALLEST_NORMAL, Outputs, as_choice, as_float, check_dtype, check_shape
from neve.runtime.operator import Results
from neve.runtime.records import A, Output, Strided, StridedOutput
from neve.runtime.steps import Steps

# The search for a whole tensor's largest magnitude runs so many blocks on each SM.
_BLOCKS_PER_SM = 8


class Result(NamedTuple, Generic[A]):
    """The field `out` of a record. Without a format there is only `data`."""

    data: Output[A] = None
    scale: StridedOutput[A] = None
    global_scale: Output[A] = None
    static_scale: Strided[A] | None = None
    static_constant: float | None = None
    format: str | None = None
    block_rows: int | None = None
    block_columns: int | None = None
    scale_layout: str = "row"
    pow2: bool = False

    @property
    def block(self) -> Block | None:
        return None if self.block_rows is None or self.block_columns is None else (self.block_rows, self.block_columns)

    @property
    def is_static(self) -> bool:
        return self.static_scale is not None or self.static_constant is not None


class Keywords(NamedTuple):
    """What a public function calls the format, the block and the static scale."""

    format: str
    block: str
    scale: str

    def as_names(self) -> dict[str, str]:
        return {"out.data": "out", "out.static_scale": self.scale, "out.static_constant": self.scale}


def quantized_result(
    keywords: Keywords,
    format: str,
    block: Sequence[int] | None,
    scale: float | Tensor | None,
    out: Any,
    layout: str | None = None,
    pow2: bool = False,
) -> Result[Tensor]:
    format = as_choice(keywords.format, format, FORMATS)
    sides = formats.as_block(keywords.block, block, format)
    buffers: tuple[Any, Any, Any] = None, None, None
    if out is not None:
        _check_buffers(out, format, sides, layout)
        buffers, layout = (out.data, out.scale, out.global_scale), out.scale_layout
    layout = formats.as_scale_layout("row" if layout is None else layout, format)
    tensor, constant = (scale, None) if isinstance(scale, Tensor) else (None, scale)
    rows, columns = sides or (None, None)
    return Result(*buffers, tensor, constant, format, rows, columns, layout, pow2)


def _check_buffers(out: Any, format: str, block: Block | None, layout: str | None) -> None:
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, not {type(out).__name__}")
    if (out.format, out.block) != (format, block) or layout not in (None, "row", out.scale_layout):
        wanted_layout = "" if layout is None else f", in the {layout} layout"
        raise ValueError(
            f"out is {out.format} in blocks of {out.block}, with scales in the {out.scale_layout} layout; "
            f"the result is {format} in blocks of {block}{wanted_layout}"
        )
    if out.packing or out.zeros is not None:
        raise ValueError("out must not be packed or have zeros, as the result has neither")
    if out.holds_copies:
        raise TypeError("out.scale must be float32, to be written in place")
    if format == "nvfp4" and out.global_scale is None:
        raise ValueError("out.global_scale must be a tensor, as the result has one")


def as_quantized(results: Results, result: Result[Tensor], out: Any, dtype: torch.dtype) -> Quantized:
    if isinstance(out, Quantized):
        return out
    data, scale, global_scale = results
    return Quantized._of_results(
        data=data, scale=scale, global_scale=global_scale, format=result.format, block=result.block,
        scale_layout=result.scale_layout, dtype=dtype,
    )  # fmt: skip


def check_result(out: Result[Array], shape: Sequence[int], dtype: str, scale_name: str, on_gpu: bool) -> Outputs:
    if out.format is None:
        return {"out.data": Allocation(shape, dtype)}
    is_nvfp4, block = out.format == "nvfp4", out.block
    if out.is_static and out.format.startswith("mx"):
        raise ValueError(f"{scale_name} must be None, as {out.format} has no static scale")
    if out.is_static and out.pow2:
        raise ValueError(f"pow2 rounds the scales that are found, so it cannot go with {scale_name}")
    if out.pow2 and is_nvfp4:
        raise ValueError("pow2 cannot go with nvfp4, whose scales are FP8")
    if out.static_constant is not None:
        as_float(scale_name, out.static_constant, low=SMALLEST_NORMAL)
    if (static := out.static_scale) is not None:
        check_dtype(static, FLOATS)
        if block is None or is_nvfp4:
            check_scalar(static)
        elif len(static.shape) > 0:
            check_shape(static, formats.scale_layout_of(shape, out.format, block, "row").shape, "one for each block")
    outputs = {
        "out.data": formats.data_layout("the result", shape, out.format),
        "out.scale": formats.scale_layout_of(shape, out.format, block, out.scale_layout),
    }
    formats.block_sides(shape, block, on_gpu)
    if is_nvfp4:
        outputs["out.global_scale"] = Allocation((), "float32")
    return outputs


def write_result(out: Result[Tensor], values: Tensor) -> None:
    """The output stage's reference."""
    if out.format is None:
        out.data.copy_(values)
        return
    static = None if out.static_scale is None else out.static_scale.float()
    if out.static_constant is not None:
        static = values.new_tensor(out.static_constant, dtype=torch.float32)
    code, sides = FORMATS[out.format].code, formats.block_sides(values.shape, out.block, False)
    codes, scales, found = reference.quantize(
        values, static, code, *sides, out.scale.dtype, out.block is None, out.pow2
    )
    out.data.copy_(codes)
    out.scale.copy_(reference.swizzle(scales) if out.scale_layout == "swizzled" else scales)
    if found is not None:
        out.global_scale.copy_(found)


def stage_arguments(out: Result[Array], shape: Sequence[int], steps: Steps) -> dict[str, Any]:
    """The arguments that every launcher with the output stage has. `shape` is that of the values."""
    rows, columns = (1, 1) if out.format is None else formats.block_sides(shape, out.block, True)
    static = out.static_scale
    return {
        "given_scale": static if static is None or static.dtype == "float32" else steps.copied(static, "float32"),
        "out": out.data,
        "out_scale": out.scale,
        "global_scale": out.global_scale,
        "code": 0 if out.format is None else FORMATS[out.format].code,
        "block_rows": rows,
        "block_columns": columns,
        "swizzled": out.scale_layout == "swizzled",
        "pow2": out.pow2,
        "given_constant": out.static_constant or 0.0,
    }


def quantize_into(out: Result[Array], x: Array, steps: Steps) -> None:
    arguments = stage_arguments(out, x.shape, steps)
    has_one_scale = out.block is None or out.format == "nvfp4" or out.scale.size == 1 < arguments["block_rows"]
    magnitudes = None
    if has_one_scale and not out.is_static:
        magnitudes = steps.empty((_BLOCKS_PER_SM * steps.gpu.sm_count,), "float32")
    steps.launch(QUANTIZE, {"dtype": x.dtype}, x=x, magnitudes=magnitudes, **arguments)
