"""Writes new latents into the caches of latent attention."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.kv_cache.append_kv import AppendKv, append_reference, append_steps
from neve.ops.kv_cache.checks import kv_scale_constant
from neve.ops.kv_cache.kernels import APPEND_LATENT
from neve.ops.kv_cache.latent import check_latent_caches, check_latent_scale, check_packed_needs_no_scale
from neve.ops.kv_cache.packed_latents import pack_latents
from neve.ops.kv_cache.scales import split_scale
from neve.runtime.arrays import Array
from neve.runtime.checks import (
    FLOATS,
    INDICES,
    Outputs,
    check_axes,
    check_dtype,
    check_in_vectors,
    check_served_count,
    check_shape,
)
from neve.runtime.operator import Operator
from neve.runtime.ranges import PADDING, Range
from neve.runtime.records import A, Rows, Strided, Updated
from neve.runtime.steps import Steps

_WIDEST_PACKED_ROPE = 256


def append_latent_(
    latent_cache: Tensor,
    rope_cache: Tensor | None,
    latent: Tensor,
    rope: Tensor | None,
    slots: Tensor,
    *,
    latent_scale: float | Tensor | None = None,
) -> None:
    """Writes each token's latent and RoPE part to its slot, which is `page * page size + offset`.

    Args:
        latent_cache, rope_cache: `[pages, page size, width]`, in the latents' dtype or FP8. Or a packed uint8 cache and
            None: its rows get e4m3 codes, a float32 scale for each 128 of them, and the RoPE part as it is.
        latent, rope: `[tokens, width]`. A model without a RoPE part gives None for it and for its cache.
        slots: `[tokens]`. One out of range, such as -1, is skipped. One that is repeated holds parts of its tokens.
        latent_scale: what both parts are divided by: a number or a scalar tensor. FP8 saturates at its largest finite
            value.

    Raises:
        ValueError, TypeError: if the tensors do not fit each other, or the caches overlap.
        UnsupportedError: on a GPU, unless the latents are bfloat16 or float16 and the widths multiples of 8; for a
            packed cache, unless they are 512 wide.
    """
    _OPERATOR(AppendLatent(latent_cache, rope_cache, latent, rope, slots, *split_scale(latent_scale)))


class AppendLatent(NamedTuple, Generic[A]):
    latent_cache: Updated[A]
    rope_cache: Updated[A] | None
    latent: Rows[A]
    rope: Rows[A] | None
    slots: Strided[A]
    latent_scales: Strided[A] | None
    latent_scale: float | None


def _check(call: AppendLatent[Array], on_gpu: bool) -> Outputs:
    latent, rope = call.latent, call.rope
    check_axes(latent, "tokens", "width")
    check_dtype(latent, FLOATS)
    if rope is not None:
        check_axes(rope, "tokens", "width")
        check_dtype(rope, [latent.dtype])
        check_shape(rope, [latent.shape[0], rope.shape[1]], "a row for each token of latent")
    check_latent_caches(call.latent_cache, call.rope_cache, latent, rope, on_gpu)
    check_latent_scale(call.latent_scales, on_gpu)
    kv_scale_constant("latent_scale", call.latent_scale)
    check_packed_needs_no_scale(call.latent_cache, call.latent_scales, call.latent_scale)
    check_dtype(call.slots, INDICES)
    check_shape(call.slots, [latent.shape[0]], "one for each token of latent")
    for cache in (call.latent_cache, call.rope_cache):
        if on_gpu and cache is not None:
            check_in_vectors(cache)
    if on_gpu and rope is not None and call.latent_cache.dtype == "uint8":
        check_served_count("for a packed cache, the width of rope", rope.shape[1], _WIDEST_PACKED_ROPE)
    return {}


def _as_keys_and_values(call: AppendLatent[Any], with_head: Callable[[Any], Any]) -> AppendKv[Any]:
    """The two parts are the key and the value of one head. Without a RoPE part the latent is written twice."""
    has_rope = call.rope_cache is not None and call.rope_cache.shape[-1] > 0
    rope_cache, rope = (call.rope_cache, call.rope) if has_rope else (call.latent_cache, call.latent)
    return AppendKv(
        with_head(call.latent_cache), with_head(rope_cache), with_head(call.latent), with_head(rope), call.slots,
        call.latent_scales, call.latent_scales, call.latent_scale, call.latent_scale,
    )  # fmt: skip


def _reference(call: AppendLatent[Tensor]) -> None:
    if (cache := call.latent_cache).dtype != torch.uint8:
        return append_reference(_as_keys_and_values(call, lambda rows: rows.unsqueeze(-2)))
    (pages, page_size, _), slots = cache.shape, call.slots.long()
    wanted = (slots >= 0) & (slots < pages * page_size)
    rows = pack_latents(call.latent, call.latent[:, :0] if call.rope is None else call.rope)
    cache[slots[wanted] // page_size, slots[wanted] % page_size] = rows[wanted]


def _steps(call: AppendLatent[Array], steps: Steps) -> None:
    if call.latent_cache.dtype != "uint8":
        append_steps(_as_keys_and_values(call, lambda rows: steps.with_axis(rows, rows.ndim - 1)), steps)
    elif call.latent.size > 0:
        steps.launch(
            APPEND_LATENT, {"dtype": call.latent.dtype}, latent=steps.in_vectors(call.latent),
            rope=call.rope and steps.in_vectors(call.rope), slots=call.slots, cache=call.latent_cache,
        )  # fmt: skip


def _ranges(call: AppendLatent[Tensor]) -> Iterator[Range]:
    yield Range("slots", call.slots, PADDING, call.latent_cache.shape[0] * call.latent_cache.shape[1] - 1)


_OPERATOR = Operator(
    "append_latent", AppendLatent, check=_check, reference=_reference, steps=_steps,
    names={"latent_scales": "latent_scale"}, ranges=_ranges,
)  # fmt: skip
