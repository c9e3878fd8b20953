"""Argument rules for sampling. Needs no framework."""

import numbers
from collections.abc import Sequence
from typing import Any

from neve.build.own import SERVED_FLOATS
from neve.runtime.rules import (
    FLOATS,
    INDICES,
    Allocation,
    Array,
    Arrays,
    Plan,
    as_choice,
    as_float,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_served_dtype,
    check_shape,
)

# These four agree with the kernels.
ORDERS = ("top_k_first", "min_p_first", "joint")
CHUNK = 128
PROPOSALS = 16
LARGEST_DIRECT_K = 2048
_LARGEST_VOCABULARY = 2**23

FILTERS = ("temperature", "top_k", "top_p", "min_p")
RANDOMNESS = ("seed", "position", "key")
FILTER_CONSTANTS = (
    "float temperature_constant, SymInt top_k_constant, float top_p_constant, float min_p_constant, int order, "
    "SymInt position_constant, bool probs"
)


def check_logits(logits: Array, kernel: bool, probs: bool, *axes: str) -> None:
    check_dtype(logits, FLOATS)
    check_axes(logits, *axes, "vocabulary")
    if logits.shape[-1] == 0:
        raise ValueError(f"the vocabulary of {logits.name} must have at least one token")
    if kernel:
        check_served_dtype(logits, ["float32"] if probs else SERVED_FLOATS)
        check_served_count(f"the vocabulary of {logits.name}", logits.shape[-1], _LARGEST_VOCABULARY)
        rows = logits.shape[0] * (logits.shape[1] if len(axes) == 2 else 1)
        check_served_count(f"a 128th of the size of {logits.name}", rows * chunks(logits.shape[-1]), 2**30)


def chunks(vocabulary: int) -> int:
    return (vocabulary + CHUNK - 1) // CHUNK


def plan_filters(
    arrays: Arrays, kernel: bool, results: int, temperature: Any, top_k: Any, top_p: Any, min_p: Any, order: Any
) -> tuple[Any, ...]:
    """Checks what is given for each row too. A filter that is a tensor is None here."""
    for name in (*FILTERS, "seed", "position"):
        if name in arrays:
            _check_per_row(arrays[name], kernel, arrays["logits"].shape[0] if name == "temperature" else results)
    if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, (int, numbers.Integral))):
        raise TypeError(f"top_k must be an integer, a tensor or None, not {type(top_k).__name__}")
    return (
        1.0 if temperature is None else as_float("temperature", temperature, low=0),
        int(top_k) if top_k is not None and 0 < int(top_k) < 2**31 else 0,
        1.0 if top_p is None else _as_fraction("top_p", top_p),
        0.0 if min_p is None else _as_fraction("min_p", min_p),
        ORDERS.index(as_choice("order", order, ORDERS)),
    )


def position_constant(arrays: Arrays, position: Any) -> int:
    """`position` is None if it is a tensor."""
    given = "position" in arrays or position is not None
    if given and "seed" not in arrays:
        raise ValueError("position counts the draws of a seed, so it needs seed")
    if "seed" in arrays and not given:
        raise ValueError("seed needs position, such as the step's number: every step would draw the same number")
    if position is not None and (isinstance(position, bool) or not isinstance(position, (int, numbers.Integral))):
        raise TypeError(f"position must be an integer or a tensor, not {type(position).__name__}")
    return 0 if position is None else int(position)


def _check_per_row(array: Array, kernel: bool, rows: int) -> None:
    if array.name in ("temperature", "top_p", "min_p"):
        check_float(array, kernel)
    else:
        check_dtype(array, INDICES)
    # Rows with one seed would all have the same luck.
    if array.name == "seed" or len(array.shape) != 1 or array.shape[0] != 1:
        check_shape(array, [rows], "one for each row")


def _as_fraction(name: str, value: Any) -> float:
    if not 0 <= (number := as_float(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return number


def index_output(arrays: Arrays, name: str, shape: Sequence[int]) -> Allocation:
    """int64, unless the caller brings an int32."""
    if name in arrays:
        check_dtype(arrays[name], INDICES)
    return Allocation(shape, arrays[name].dtype if name in arrays else "int64")


def plan_sample(
    arrays: Arrays, kernel: bool, probs: bool, keeps_ties: bool, return_logprob: bool, position: Any, *filters: Any
) -> Plan:
    check_logits(arrays["logits"], kernel, probs, "rows")
    if "rows" in arrays:
        check_dtype(arrays["rows"], INDICES)
        check_axes(arrays["rows"], "results")
    results = arrays.get("rows", arrays["logits"]).shape[0]
    outputs = index_output(arrays, "out", [results]), Allocation([results], "float32") if return_logprob else None
    return Plan(
        outputs,
        (*plan_filters(arrays, kernel, results, *filters), position_constant(arrays, position), probs, keeps_ties),
    )


def plan_distribution(arrays: Arrays, kernel: bool, probs: bool, keeps_ties: bool, masks: bool, *filters: Any) -> Plan:
    logits = arrays["logits"]
    check_logits(logits, kernel, probs, "rows")
    output = Allocation(logits.shape, logits.dtype if masks or logits.dtype == "float64" else "float32")
    return Plan([output], (*plan_filters(arrays, kernel, logits.shape[0], *filters), 0, probs, keeps_ties, masks))
