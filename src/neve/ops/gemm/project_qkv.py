"""All that a layer does before attention."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple

from torch import Tensor

from neve.ops.gemm import checks
from neve.ops.gemm.fusion import Norm, fold_norm, token_arguments
from neve.ops.gemm.kernels import STREAMED_QKV
from neve.ops.gemm.norm_linear import NormLinear, check_norm_linear, launch_norm_linear, norm_linear_reference
from neve.ops.gemm.streamed.plan import Place, Streamed, plan_stream
from neve.ops.kv_cache.append_kv import SCALE_NAMES
from neve.ops.kv_cache.checks import check_caches
from neve.ops.kv_cache.scales import split_scale
from neve.ops.quant.encoded import Encoded, encoded
from neve.ops.quant.operand import Operand, operand_of
from neve.ops.quant.quantized import Quantized
from neve.ops.rows.rope import Rope, check_rope, launch_rope, rope_arguments, rope_ranges, rope_reference
from neve.runtime.arrays import Array
from neve.runtime.checks import Outputs, check_axes
from neve.runtime.gpu import Gpu
from neve.runtime.operator import Operator
from neve.runtime.ranges import Range
from neve.runtime.records import A, Output, Rows, Strided, Updated
from neve.runtime.steps import Steps


def project_qkv_(
    x: Tensor,
    norm_weight: Tensor | None,
    w: Tensor | Quantized,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    bias: Tensor | None = None,
    batch_invariant: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    interleaved: bool = False,
    axes: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`norm_linear` to q, k and v, and then `rope_append_kv_`.

    Args:
        x: `[tokens, hidden]`.
        w: the rows of q's projection, then k's and then v's. The caches tell the KV heads and the head dims.
        norm_weight, bias, batch_invariant: as in `norm_linear`.
        eps, weight_offset: hold for the norm of x and for those of the heads.
        cos, sin, positions, interleaved, axes: the rotation's, as in `rope_`.
        k_cache, v_cache, slots, k_scale, v_scale: the cache write's, as in `append_kv_`.
        q_weight, k_weight: `[head dim]`; without one, that side's heads are not normalised.

    Returns:
        q, k and v as attention takes them: `[tokens, heads, head dim]` each, and views of one tensor.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other, or the caches overlap.
        UnsupportedError: on a GPU, for what `linear` or `rope_append_kv_` does not take.
    """
    (k_scales, k_constant), (v_scales, v_constant) = split_scale(k_scale), split_scale(v_scale)
    call = ProjectQkv(
        operand_of(w), x, norm_weight, eps, weight_offset, bias, batch_invariant, cos, sin, positions, interleaved,
        axes, q_weight, k_weight, k_cache, v_cache, slots, k_scales, v_scales, k_constant, v_constant,
    )  # fmt: skip
    out = _OPERATOR(call)[0]
    q, k, v = (_heads_of(out, *side) for side in _sides(call, out.shape[1]))
    return q, k, v


class ProjectQkv(NamedTuple, Generic[A]):
    w: Operand[A]
    x: Rows[A]
    norm_weight: Rows[A] | None
    eps: float
    weight_offset: float
    bias: Strided[A] | None
    batch_invariant: bool
    cos: Rows[A]
    sin: Rows[A]
    positions: Strided[A] | None
    interleaved: bool
    axes: Strided[A] | None
    q_weight: Rows[A] | None
    k_weight: Rows[A] | None
    k_cache: Updated[A]
    v_cache: Updated[A]
    slots: Strided[A]
    k_scales: Strided[A] | None
    v_scales: Strided[A] | None
    k_scale: float | None
    v_scale: float | None
    out: Output[A] = None


def _sides(call: ProjectQkv[Any], features: int) -> list[tuple[int, int, int]]:
    """The first feature, the heads and the head dim of q, k and v."""
    kv_heads, head_dim, v_dim = call.k_cache.shape[2], call.k_cache.shape[3], call.v_cache.shape[3]
    first_k = features - kv_heads * (head_dim + v_dim)
    return [
        (0, first_k // head_dim, head_dim),
        (first_k, kv_heads, head_dim),
        (first_k + kv_heads * head_dim, kv_heads, v_dim),
    ]


def _heads_of(rows: Tensor, first: int, heads: int, head_dim: int) -> Tensor:
    return rows.narrow(1, first, heads * head_dim).view(rows.shape[0], heads, head_dim)


def _product(call: ProjectQkv[Any]) -> NormLinear[Any]:
    return NormLinear(
        call.w, call.x, call.norm_weight, call.eps, call.weight_offset, call.bias, call.out, None, call.batch_invariant
    )


def _rotation(call: ProjectQkv[Any], features: int, view: Callable[[int, int, int], Any]) -> Rope[Any]:
    q, k, v = (view(*side) for side in _sides(call, features))
    return Rope(q=q, k=k, v=v, **{name: getattr(call, name) for name in Rope._fields if name in call._fields})


def _check(call: ProjectQkv[Array], on_gpu: bool) -> Outputs:
    check_axes(x := call.x, "tokens", "hidden")
    outputs = check_norm_linear(_product(call), on_gpu)
    check_caches(call.k_cache, call.v_cache, x, on_gpu)
    tokens, features = outputs["out"].shape
    (_, heads, head_dim), (first_k, kv_heads, _), _ = _sides(call, features)
    if heads < 1 or first_k != heads * head_dim:
        raise ValueError(
            f"w has {features} rows. The {kv_heads} KV heads of k_cache and v_cache take {features - first_k}, and the "
            f"rest must be one or more heads of {head_dim}"
        )
    check_rope(_rotation(call, features, lambda _, *head: x._replace(shape=(tokens, *head))), on_gpu)
    return outputs


def _rotation_of_tensors(call: ProjectQkv[Tensor]) -> Rope[Tensor]:
    return _rotation(call, call.out.shape[1], lambda *side: _heads_of(call.out, *side))


def _reference(call: ProjectQkv[Tensor]) -> None:
    norm_linear_reference(_product(call))
    rope_reference(_rotation_of_tensors(call))


def _steps(call: ProjectQkv[Array], steps: Steps) -> None:
    (tokens, features), x, w = call.out.shape, Encoded(call.x), encoded(call.w)
    if tokens == 0:
        return
    if not (streamed := _plan(call, x, w, steps.gpu)):

        def view(first: int, heads: int, head_dim: int) -> Array:
            return steps.view(call.out, (tokens, heads, head_dim), (features, head_dim, 1), first)

        launch_norm_linear(_product(call), steps)
        launch_rope(_rotation(call, features, view), steps)
        return
    x, norm = fold_norm(x, Norm(call.norm_weight, call.eps, call.weight_offset), streamed, steps)
    rotation = rope_arguments(_rotation(call, features, lambda *_: call.out), steps)
    arguments = token_arguments(x.data, norm, steps) | streamed.arguments(w, steps)
    arguments |= {name: value for name, value in rotation.items() if name not in ("q", "k", "v")}
    streamed.launch(steps, **arguments, bias=call.bias, out=call.out)


def _plan(call: ProjectQkv[Array], x: Encoded[Array], w: Encoded[Array], gpu: Gpu) -> Streamed | None:
    """None if the streamed kernel could not turn these heads."""
    (tokens, features), head_dim = call.out.shape, call.k_cache.shape[3]
    turns = call.v_cache.shape[3] == head_dim and (call.interleaved or head_dim % (2 * call.cos.shape[-1]) == 0)
    if call.batch_invariant or not turns:
        return None
    gap = 1 if call.interleaved else call.cos.shape[-1]
    streamed = plan_stream(STREAMED_QKV, x, w, gpu, Place.BEFORE_ATTENTION, tokens=tokens, gap=gap)
    normalizes_heads = call.q_weight is not None or call.k_weight is not None
    return (
        streamed.in_clusters(features // head_dim, head_dim // 2, tokens) if streamed and normalizes_heads else streamed
    )


def _ranges(call: ProjectQkv[Tensor]) -> Iterator[Range]:
    return rope_ranges(_rotation_of_tensors(call))


_OPERATOR = Operator(
    "project_qkv", ProjectQkv, check=_check, reference=_reference, steps=_steps,
    names=checks.operand_names("w") | SCALE_NAMES, ranges=_ranges,
)  # fmt: skip
