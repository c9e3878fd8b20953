"""A GEMM with a norm before it and an activation or a sum after it: in one launch for a few tokens, and else apart."""

import math
from typing import Any, NamedTuple

from neve.ops.gemm.dense.steps import flattened_result, launch_gemm
from neve.ops.gemm.forms import aligned
from neve.ops.gemm.kernels import STREAMED_LINEAR
from neve.ops.gemm.streamed.plan import Place, Streamed, plan_stream
from neve.ops.quant.encoded import Encoded
from neve.ops.quant.result import Result
from neve.ops.rows.activation import KINDS, Activation, launch_activation
from neve.ops.rows.rms_norm import RmsNorm, launch_rms_norm
from neve.runtime.arrays import Array
from neve.runtime.steps import Steps


class Norm(NamedTuple):
    weight: Array | None
    eps: float
    weight_offset: float
    out: Array | None = None
    """Takes the normalised rows, if the caller wants them."""


class Gate(NamedTuple):
    kind: str
    interleaved: bool
    limit: float | None


def launch_fused_gemm(
    x: Encoded[Array], w: Encoded[Array], bias: Array | None, out: Array, batch_invariant: bool, steps: Steps,
    *, norm: Norm | None = None, gate: Gate | None = None, accumulates: bool = False,
) -> None:  # fmt: skip
    tokens, streamed = math.prod(out.shape[:-1]), None
    # The streamed kernel sums in another order than the dense one, which larger batches take.
    if (norm or gate or accumulates) and not batch_invariant and w.data.ndim == 2 and out.size > 0:
        gap, place = out.shape[-1] if gate and not gate.interleaved else 1, Place.FIRST if accumulates else Place.SECOND
        streamed = plan_stream(STREAMED_LINEAR, x, w, steps.gpu, place, tokens=tokens, gap=gap, may_part_tokens=True)
    x, norm = fold_norm(x, norm, streamed, steps)
    if streamed and (norm or gate or accumulates):
        arguments = token_arguments(x.data, norm, steps) | streamed.arguments(w, steps)
        normalized = norm and norm.out and steps.flattened(norm.out, out.ndim - 1)
        kind, interleaved, limit = (KINDS.index(gate.kind), gate.interleaved, gate.limit) if gate else (-1, False, None)
        with flattened_result(out, out.ndim - 1, accumulates, steps) as written:
            streamed.launch(
                steps, **arguments, bias=bias, out=written, normalized=normalized, activation=kind,
                interleaved=interleaved, limit=limit or 0.0, accumulates=accumulates,
            )  # fmt: skip
    elif gate:
        launch_gemm(
            x, w, bias, both := steps.empty((*out.shape[:-1], 2 * out.shape[-1]), out.dtype), batch_invariant, steps
        )
        if out.size > 0:
            launch_activation(Activation(Result(out), both, gate.kind, True, gate.interleaved, gate.limit), steps)
    else:
        launch_gemm(x, w, bias, out, batch_invariant, steps, accumulates)


def fold_norm(
    x: Encoded[Array], norm: Norm | None, streamed: Streamed | None, steps: Steps
) -> tuple[Encoded[Array], Norm | None]:
    """Returns the product's input and the norm that is left to its kernel. Any other runs first."""
    if norm is None or (streamed and _can_fold(x.data, norm)):
        return x, norm
    normalized = norm.out or steps.empty(x.data.shape, x.data.dtype)
    launch_rms_norm(RmsNorm(Result(normalized), x.data, norm.weight, norm.eps, norm.weight_offset), steps)
    return Encoded(normalized), None


def _can_fold(x: Array, norm: Norm) -> bool:
    """The kernel multiplies by the weight before it divides by the root, which float16 has not the range for."""
    return x.dtype == (norm.weight or x).dtype == "bfloat16" and norm.weight_offset in (0, 1)


def token_arguments(x: Array, norm: Norm | None, steps: Steps) -> dict[str, Any]:
    """What a streamed kernel takes of x and its norm."""
    weight, eps, weight_offset, _ = norm or Norm(None, 0.0, 0.0)
    return {
        "x": aligned(steps.flattened(x, x.ndim - 1), steps),
        "norm_weight": weight and aligned(weight, steps),
        "normalizes": norm is not None,
        "eps": eps,
        "weight_offset": weight_offset,
    }
