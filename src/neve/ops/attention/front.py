"""The way from an attention operator's public arguments to its op: checks, constants and outputs."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from neve.ops.attention import rules
from neve.ops.attention.call import INPUTS, SCHEMA, Call
from neve.ops.attention.kv_scale import split_kv_scale
from neve.ops.attention.launch import launch
from neve.ops.attention.reference import attend_batch
from neve.runtime import tensors
from neve.runtime.library import define_op
from neve.runtime.rules import Arrays, as_count, as_float

Result = Tensor | tuple[Tensor, Tensor]


class Options(TypedDict, total=False):
    """What dense, ragged and paged attention all take, beside `return_lse`."""

    causal: bool
    scale: float | None
    window: rules.Window | None
    softcap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    batch_invariant: bool
    out: Tensor | None


# The op's names for the arguments that users know by others.
_FIELDS = {
    "k_cache": "k",
    "v_cache": "v",
    "kv_offsets": "page_offsets",
    "tree_mask": "mask",
    "packed_mask": "mask",
    "k_scale": "k_scales",
    "v_scale": "v_scales",
    "q_latent": "q",
    "q_rope": "q_tail",
    "latent_cache": "k",
    "rope_cache": "k_tail",
}
_WITH_ROWS = frozenset(("q", "k", "v", "q_tail", "k_tail", "mask", "k_block_scales", "v_block_scales", "out"))


class Operator:
    def __init__(self, name: str, check: Callable[[Arrays, bool], None]) -> None:
        self._check = check
        self._op = define_op(
            name + SCHEMA,
            cpu=lambda *arguments: attend_batch(Call(*arguments).with_kv_heads()),
            cuda=lambda *arguments: launch(Call(*arguments).with_kv_heads()),
        )

    def run(
        self,
        required: Mapping[str, Any],
        optional: Mapping[str, Any],
        *,
        causal: bool,
        scale: float | None = None,
        window: rules.Window | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        rope_theta: float | None = None,
        rope_scale: float = 1.0,
        max_q_len: int | None = None,
        return_lse: bool = False,
        batch_invariant: bool = False,
        out: Tensor | None = None,
    ) -> Result:
        """`required` and `optional` hold the operator's own tensors, under their public names."""
        k_scales, v_scales = split_kv_scale("k_scale", k_scale), split_kv_scale("v_scale", v_scale)
        optional = {
            **optional, "sinks": sinks, "alibi_slopes": alibi_slopes, "k_scale": k_scales.tensor,
            "v_scale": v_scales.tensor, "out": out,
        }  # fmt: skip
        arrays = tensors.describe(required, optional)
        named = {name: required[name] if name in required else optional[name] for name in arrays}
        fields = {_FIELDS.get(name, name): tensor for name, tensor in named.items()}
        q, v = fields["q"], fields.setdefault("v", fields["k"])

        kernel = tensors.needs_kernel(q)
        self._check(arrays, kernel)
        tensors.check_rows(**{name: x for name, x in named.items() if _FIELDS.get(name, name) in _WITH_ROWS})
        tensors.check_writable(out=out)
        if kernel:
            tensors.check_aligned(**{name: tensor for name, tensor in named.items() if name.endswith("_cache")})
        constants = (
            None if scale is None else as_float("scale", scale),
            rules.softcap_constant(softcap),
            k_scales.constant,
            v_scales.constant,
            *rules.window_sides(window, causal),
            bool(batch_invariant),
            *rules.rope_constants(rope_theta, rope_scale, q.shape[-1]),
            None if max_q_len is None else min(as_count("max_q_len", max_q_len), rules.MAX_QUERY_ROWS),
        )

        if out is None:
            out = q.new_empty((*q.shape[:-1], v.shape[-1] * (2 if "v_block_scales" in fields else 1)))
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None
        self._op(*(fields.get(name) for name in INPUTS), out, lse, *constants)
        return out if lse is None else (out, lse)
