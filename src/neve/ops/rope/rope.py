"""Rotary embeddings in place, alone and with all else that a layer does before attention."""

from typing import Any

from torch import Tensor

from neve.ops.attention.append_kv import append_reference
from neve.ops.norm.rms_norm import reference as norm_reference
from neve.ops.rope.kernels import ROPE
from neve.ops.rope.reference import rotate_tokens
from neve.ops.rope.rules import plan_rope
from neve.runtime import tensors
from neve.runtime.launch import find_launch
from neve.runtime.operator import Function, Operator


def rope_(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *, positions: Tensor | None = None, interleaved: bool = False
) -> None:
    """Turns each pair `(a, b)` of each head into `(a * cos - b * sin, b * cos + a * sin)`.

    Args:
        q, k: `[tokens, heads, head dim]` or `[batch, tokens, heads, head dim]`.
        cos, sin: `[table rows, pairs]` with `positions`, and otherwise `[..., tokens, pairs]`; in q's dtype or float32.
            Columns from `2 * pairs` on are left alone.
        positions: each token's row of the table. One outside it leaves the token as it is.
        interleaved: pair adjacent columns, not column `i` with `i + pairs`.
    """
    _ROPE.run(
        [cos, sin, positions, None, None, None, None, None, None, q, k, None, None], (interleaved, 0.0, None, None)
    )


def rope_append_kv_(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """In one launch: `rms_norm` of each head of q and k that has a weight, `rope_`, and `append_kv_`.

    q and k are updated in place, and rounded once. The other arguments are those of the three operators.
    """
    k_tensor, k_scale = (k_scale, None) if isinstance(k_scale, Tensor) else (None, k_scale)
    v_tensor, v_scale = (v_scale, None) if isinstance(v_scale, Tensor) else (None, v_scale)
    _ROPE_APPEND.run(
        [cos, sin, positions, v, slots, q_weight, k_weight, k_tensor, v_tensor, q, k, k_cache, v_cache],
        (interleaved, eps, k_scale, v_scale),
    )


def reference(
    cos: Tensor, sin: Tensor, positions: Tensor | None, v: Any, slots: Any, q_weight: Tensor | None,
    k_weight: Tensor | None, k_scales: Tensor | None, v_scales: Tensor | None, q: Tensor, k: Any, k_cache: Any,
    v_cache: Any, interleaved: bool, eps: float, k_scale: float, v_scale: float,
) -> None:  # fmt: skip
    for x, weight in ((q, q_weight), (k, k_weight)):
        if x is not None:
            normed = x if weight is None else norm_reference(x, weight, eps=eps)
            x.copy_(rotate_tokens(normed, cos, sin, positions, interleaved))
    if k_cache is not None:
        append_reference(k, v, slots, k_scales, v_scales, k_cache, v_cache, k_scale, v_scale)


def _operator(name: str, *required: str) -> Operator:
    inputs = ("cos", "sin", "positions", "v", "slots", "q_weight", "k_weight", "k_scale", "v_scale")

    def find(*arguments: Any) -> Function:
        q = arguments[len(inputs)]
        return find_launch(ROPE, q.get_device(), dtype=tensors.dtype_name(q), appends=int(bool(required))).function

    return Operator(
        name,
        inputs=inputs,
        updated=("q", "k", "k_cache", "v_cache"),
        required=("q", "cos", "sin", *required),
        strided=("positions", "slots", "k_scale", "v_scale"),
        constants="bool interleaved, float eps, float k_constant, float v_constant",
        plan=plan_rope,
        reference=reference,
        find=find,
    )


_ROPE = _operator("rope")
_ROPE_APPEND = _operator("rope_append_kv", "k", "v", "k_cache", "v_cache", "slots")
