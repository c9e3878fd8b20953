"""A call's features, of which each kernel lists those that it serves. Needs no framework.

Every input and option that is set counts as one. So a new one is refused until a kernel lists it, and is never ignored.
"""

from typing import Any

from neve.build.errors import UnsupportedError
from neve.ops.attention.call import Constants, Inputs, Options, settle_constants

_DEFAULTS = settle_constants(Options(causal=False), head_dim=1)
# What every kernel takes.
_BASICS = frozenset((
    "q", "k", "v", "q_offsets", "kv_lens", "sinks", "scale", "softcap", "left", "right",
    "batch_invariant", "max_q_len", "deterministic", "allows_8_bits", "block_size",
))  # fmt: skip


def unserved_features(x: Inputs[Any], c: Constants, served: frozenset[str]) -> list[str]:
    used = [x.layout, *(name for name, array in zip(x._fields, x, strict=True) if array is not None)]
    used += [name for name in c._fields if name not in _BASICS and getattr(c, name) != getattr(_DEFAULTS, name)]
    return [name for name in used if name not in served and name not in _BASICS]


def check_served(what: str, x: Inputs[Any], c: Constants, served: frozenset[str]) -> None:
    if unserved := unserved_features(x, c, served):
        raise UnsupportedError(f"{what} is not served with {' or '.join(unserved)}")


def shared_arguments(x: Inputs[Any], c: Constants) -> dict[str, Any]:
    """Returns the arguments that the decode and the prefill launcher both take."""
    return {
        "q": x.q, "page_table": x.page_table, "kv_lens": x.kv_lens, "q_offsets": x.q_offsets, "sinks": x.sinks,
        "k_scales": x.k_scales, "v_scales": x.v_scales, "scale": c.scale, "softcap": c.softcap, "k_scale": c.k_scale,
        "v_scale": c.v_scale, "window_left": c.left, "window_right": c.right, "batch_invariant": c.batch_invariant,
    }  # fmt: skip
