"""Makes the operator for each layout of attention."""

from collections.abc import Iterable, Iterator
from typing import TypedDict

from torch import Tensor

from neve.build.errors import UnsupportedError
from neve.build.own import FP8
from neve.ops.attention import checks, gradients, reference
from neve.ops.attention.backward import steps as backward
from neve.ops.attention.call import DIFFERENTIABLE, Attention, Inputs, Window, public_names, settle_constants
from neve.ops.attention.features import check_served
from neve.ops.attention.select import launch_forward
from neve.ops.attention.views import for_kernels
from neve.ops.kv_cache.latent import check_packed_needs_no_scale
from neve.ops.kv_cache.pages import page_ranges
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs
from neve.runtime.operator import Operator, Results
from neve.runtime.ranges import PADDING, Range, offset_ranges
from neve.runtime.steps import Steps

Result = Tensor | tuple[Tensor, Tensor]


class SharedOptions(TypedDict, total=False):
    """What dense, ragged and paged attention all take, beside `return_lse`."""

    causal: bool
    scale: float | None
    window: Window | None
    softcap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    batch_invariant: bool
    out: Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    rope_theta: float | None
    rope_scale: float


def attention_operator(
    name: str, required: Iterable[str] = (), *, differentiable: bool = False, **renamed: str
) -> Operator[Attention[Tensor]]:
    """`required` are inputs beside q, k and v, and `renamed` the public names that are not the inputs' own."""
    operator: Operator[Attention[Tensor]] = Operator(
        name, Attention, check=_check, reference=_reference, steps=_steps, names=public_names(**renamed),
        required=[f"x.{field}" for field in required], ranges=_ranges,
        differentiable=[f"x.{field}" for field in DIFFERENTIABLE if differentiable],
        differentiate=gradients.attend_differentiably,
    )  # fmt: skip
    return operator


def delivered(results: Results, return_lse: bool) -> Result:
    out: Tensor = results[0]
    return (out, results[1]) if return_lse else out


def _check(call: Attention[Array], on_gpu: bool) -> Outputs:
    x = call.x
    checks.check_inputs(x, on_gpu)
    constants = settle_constants(call.options, x.q.shape[-1])
    if x.indices is not None and constants.rope_theta:
        raise ValueError("indices and rope_theta cannot be given together")
    if x.block_mask is not None:
        checks.check_block_mask(x, constants, on_gpu)
    if x.q_rope is not None:
        check_packed_needs_no_scale(x.k, x.k_scales, call.options.k_scale)
    needs_gradients = any(array is not None and array.needs_gradient for array in (x.q, x.k, x.v, x.sinks))
    if needs_gradients:
        if call.out is not None:
            raise ValueError("out cannot be given where a gradient is required: leave it out, or use torch.no_grad()")
        if constants.allows_8_bits:
            raise UnsupportedError("attention's gradient is not served with precision='8bit'")
        check_served("attention's gradient", x, constants, backward.SERVES)
        if on_gpu:
            checks.check_differentiated_widths(x.q.shape[-1], x.v.shape[-1])
    outputs = {"out": Allocation(x.out_shape(), _out_dtype(call))}
    if call.return_lse or needs_gradients:
        outputs["lse"] = Allocation(x.q.shape[:-1], "float32")
    return outputs


def _out_dtype(call: Attention[Array]) -> str:
    if call.x.q.dtype not in FP8:
        return call.x.q.dtype
    return "float16" if call.out is not None and call.out.dtype == "float16" else "bfloat16"


def _reference(call: Attention[Tensor]) -> None:
    reference.attend(call.x, settle_constants(call.options, call.x.q.shape[-1]), call.out, call.lse)


def _steps(call: Attention[Array], steps: Steps) -> None:
    if (out := call.out).size == 0:
        return
    written = out if out.is_in_vectors() else steps.empty(out.shape, out.dtype)
    launch_forward(
        for_kernels(call.x, steps), settle_constants(call.options, call.x.q.shape[-1]), written, call.lse, steps
    )
    steps.copy(out, written)


def _ranges(call: Attention[Tensor]) -> Iterator[Range]:
    x: Inputs[Tensor] = call.x
    yield from offset_ranges("q_offsets", x.q_offsets, len(x.q))
    yield from offset_ranges("kv_offsets", x.kv_offsets, len(x.k))
    if x.packed_mask is not None:
        yield from offset_ranges("mask_offsets", x.mask_offsets, len(x.packed_mask))
    if x.kv_offsets is not None:
        yield Range("kv_lens", x.kv_lens, 0, x.kv_offsets.diff().clamp(min=0))
    if x.page_table is None or x.kv_lens is None:
        return
    yield from page_ranges(x.k, x.page_table, x.kv_lens, x.page_offsets)
    yield Range("indices", x.indices, PADDING, x.page_table.shape[-1] * x.k.shape[1] - 1)
