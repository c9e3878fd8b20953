"""Argument rules for the activations. Needs no framework."""

from collections.abc import Sequence
from typing import Any

from neve.runtime import rows
from neve.runtime.rules import SMALLEST_NORMAL, Arrays, as_choice, as_float

# In the order of `Activation` in neve/activation.cuh.
KINDS = ("silu", "gelu", "gelu_tanh", "gelu_sigmoid", "gpt_oss")


def plan_activation(
    arrays: Arrays, kernel: bool, kind: str, gated: bool, interleaved: bool, limit: float | None
) -> tuple[Sequence[int], tuple[Any, ...]]:
    """A limit of 0 stands for none."""
    x = arrays["x"]
    rows.check_float_rows(x, kernel)
    width, kind = x.shape[-1], as_choice("kind", kind, KINDS)
    if not gated and (interleaved or limit is not None or kind == "gpt_oss"):
        raise ValueError("interleaved, limit and the kind 'gpt_oss' need gated=True")
    if gated and width % 2 != 0:
        raise ValueError(f"gated, the width of x must be even, not {width}")
    if "gate_logits" in arrays:
        logits = arrays["gate_logits"]
        rows.check_operand_dtype(logits, x)
        rows.check_row_shape(logits, False)
        if width % logits.shape[-1] != 0:
            raise ValueError(f"the {logits.shape[-1]} heads of gate_logits must divide the width of x, {width}")
        rows.check_broadcast(logits, x, (logits.shape[-1],))
    limit = 0.0 if limit is None else as_float("limit", limit, low=SMALLEST_NORMAL)
    return (*x.shape[:-1], width // 2 if gated else width), (KINDS.index(kind), bool(gated), bool(interleaved), limit)
