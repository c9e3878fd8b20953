"""The temperature and the filters, as a part of the record of each operator that samples."""

from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from neve.build.own import SERVED_FLOATS
from neve.runtime.arrays import Array, ceil_div
from neve.runtime.checks import (
    FLOATS,
    INDICES,
    as_choice,
    as_float,
    check_axes,
    check_dtype,
    check_float,
    check_served_count,
    check_served_dtype,
    check_shape,
)
from neve.runtime.records import A, Rows, Strided

# The reference draws what the kernels draw, so it shares these with them. A test compares the two sides.
ORDERS = ("top_k_first", "min_p_first", "joint")
CHUNK = 128
LARGEST_DIRECT_K = 2048

SETTINGS = ("temperature", "top_k", "top_p", "min_p")
FILTER_NAMES = {f"filters.{name}{suffix}": name for name in SETTINGS for suffix in ("", "_constant")}
FILTER_NAMES["filters.allowed"] = "allowed"
MASK_BITS = 32
_LARGEST_VOCABULARY = 2**23


class Filters(NamedTuple, Generic[A]):
    """Each setting is a tensor with a value for each row, or a constant, or neither."""

    temperature: Strided[A] | None
    temperature_constant: float | None
    top_k: Strided[A] | None
    top_k_constant: int | None
    top_p: Strided[A] | None
    top_p_constant: float | None
    min_p: Strided[A] | None
    min_p_constant: float | None
    order: str
    from_probs: bool
    keep_ties: bool
    allowed: Rows[A] | None

    def constants(self) -> tuple[float, int, float, float]:
        """Returns the numbers in the order of `SETTINGS`. One that was not given has the value that turns it off."""
        top_k = self.top_k_constant
        return (
            1.0 if self.temperature_constant is None else self.temperature_constant,
            top_k if top_k is not None and 0 < top_k < 2**31 else 0,
            1.0 if self.top_p_constant is None else self.top_p_constant,
            self.min_p_constant or 0.0,
        )


def filters_of(
    logits: Any,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
    order: str,
    from_probs: bool,
    keep_ties: bool,
    allowed: Tensor | None = None,
) -> Filters[Tensor]:
    if from_probs:
        if isinstance(temperature, Tensor) or temperature != 1:
            raise ValueError("temperature is for logits, not for probabilities")
        temperature = None
    if torch.compiler.is_compiling() and isinstance(logits, Tensor):
        temperature = _traced("temperature", temperature, logits)
        top_p, min_p = _traced("top_p", top_p, logits), _traced("min_p", min_p, logits)
    return Filters(
        *split(temperature), *split(top_k), *split(top_p), *split(min_p), order, from_probs, keep_ties, allowed
    )


def split(setting: Any) -> tuple[Tensor | None, Any]:
    """A tensor with at least one axis and None, or None and a constant."""
    if not isinstance(setting, Tensor):
        return None, setting
    return setting[None] if setting.dim() == 0 else setting, None


def _traced(name: str, setting: Any, logits: Tensor) -> Any:
    """An op's float is a constant of the compiled graph, so each new value would compile again. A tensor's is not."""
    if not isinstance(setting, float):
        return setting
    _check_constant(name, setting)
    return logits.new_ones(1, dtype=torch.float32) * setting


def check_logits(logits: Array, from_probs: bool, on_gpu: bool, *axes: str) -> None:
    check_dtype(logits, FLOATS)
    check_axes(logits, *axes, "vocabulary")
    if (vocabulary := logits.shape[-1]) == 0:
        raise ValueError(f"the vocabulary of {logits.name} must have at least one token")
    if on_gpu:
        check_served_dtype(logits, ["float32"] if from_probs else SERVED_FLOATS)
        check_served_count(f"the vocabulary of {logits.name}", vocabulary, _LARGEST_VOCABULARY)
        rows = logits.shape[0] * (logits.shape[1] if len(axes) == 2 else 1)
        padded_size = rows * ceil_div(vocabulary, CHUNK) * CHUNK
        check_served_count(f"the size of {logits.name}, in whole chunks of {CHUNK},", padded_size, CHUNK * 2**30)


def check_filters(filters: Filters[Array], logits: Array, results: int, on_gpu: bool) -> None:
    """The temperature and the mask go with the logits' rows, and the filters with the `results`."""
    rows = logits.shape[0]
    if filters.allowed is not None:
        check_dtype(filters.allowed, ["int32"])
        words = ceil_div(logits.shape[-1], MASK_BITS)
        check_shape(filters.allowed, [*logits.shape[:-1], words], "a bit for each of the logits")
    for array, count in ((filters.temperature, rows), (filters.top_p, results), (filters.min_p, results)):
        if array is not None:
            check_float(array, on_gpu)
            check_per_row(array, count)
    if filters.top_k is not None:
        check_dtype(filters.top_k, INDICES)
        check_per_row(filters.top_k, results)
    for name in ("temperature", "top_p", "min_p"):
        if (constant := getattr(filters, f"{name}_constant")) is not None:
            _check_constant(name, constant)
    as_choice("order", filters.order, ORDERS)


def check_per_row(array: Array, rows: int) -> None:
    if array.ndim != 1 or array.shape[0] != 1:
        check_shape(array, [rows], "one for each row")


def _check_constant(name: str, value: float) -> None:
    if name == "temperature":
        as_float(name, value, low=0)
    elif not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
