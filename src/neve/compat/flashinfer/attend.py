"""FlashInfer's options, layouts and LSE, around any of neve's attention operators."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import neve
from neve.build.errors import UnsupportedError
from neve.compat import refusals
from neve.compat.batches import in_float8, widened
from neve.runtime.checks import as_choice

KvCache = Tensor | tuple[Tensor, Tensor]
Scale = float | Tensor | None
LOG2_E = math.log2(math.e)

screen = functools.partial(
    refusals.screen,
    # Choices of kernel, and second descriptions of what the tensors say themselves.
    unused={
        *("backend", "enable_pdl", "non_blocking", "use_fp16_qk_reduction", "use_fp16_softmax", "use_profiler"),
        *("data_type", "q_data_type", "kv_data_type", "block_tables", "seq_lens_q", "uniform_q_len"),
        *("max_token_per_sequence", "max_sequence_kv", "global_override_indptr_cpu", "multi_ctas_kv_counter_buffer"),
        *("fp8q_backend", "length_aware_schedule", "lse_mode"),
    },
    switches={
        *("token_pos_in_items_len", "variant_owns_mask", "skip_softmax_threshold_scale_factor"),
        *("uses_spcompress", "enable_block_sparse_attention", "use_token_head_sf", "v_sf_swizzled", "cp_rank"),
        *("sparse_top_k", "skip_softmax", "use_sinks"),
    },
    defaults={"cp_world": 1, "output_scale": "none", "scale_mode": "default"},
)


def as_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    found = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if found is not None and not isinstance(found, torch.dtype):
        raise TypeError(f"{dtype!r} is not a dtype of torch")
    return found


def token_major(x: Tensor, kv_layout: str) -> Tensor:
    return x.transpose(-3, -2) if as_choice("kv_layout", kv_layout, ("NHD", "HND")) == "HND" else x


def split_cache(cache: KvCache, kv_layout: str) -> tuple[Tensor, Tensor]:
    """K and V as `[pages, page size, heads, head dim]`. Pages of one token may come without that dimension."""
    if isinstance(cache, Tensor) and (cache.dim() not in (4, 5) or cache.shape[1] != 2):
        raise ValueError(f"a KV cache must be a pair, or a tensor of [pages, 2, ...], not {list(cache.shape)}")
    k, v = cache.unbind(1) if isinstance(cache, Tensor) else cache
    if k.dim() == 3:
        return k[:, None], v[:, None]
    return token_major(k, kv_layout), token_major(v, kv_layout)


def block_scales(kv_cache_sf: KvCache | None, kv_layout: str) -> dict[str, Tensor]:
    if kv_cache_sf is None:
        return {}
    return dict(zip(("k_block_scales", "v_block_scales"), split_cache(kv_cache_sf, kv_layout), strict=True))


def scale_product(first: Scale, second: Scale) -> Scale:
    return second if first is None else first if second is None else first * second


def positional_scales(q: Tensor, scales: tuple[Scale, ...], options: dict[str, Any]) -> dict[str, Scale]:
    """With FP8 queries, a wrapper's `run` takes each head's scales after its tensors, beside those in `options`."""
    if not scales:
        return {}
    if not in_float8(q) or len(scales) != 3:
        raise UnsupportedError("after its tensors, run() takes only the three scales of FP8 q, k and v by position")
    names = "q_scale", "k_scale", "v_scale"
    return {name: scale_product(scale, options.get(name)) for name, scale in zip(names, scales, strict=True)}


def attend(
    operator: Callable[..., Any], q: Tensor, *tensors: Tensor, causal: bool, pos_encoding_mode: str = "NONE",
    window_left: int = -1, window_right: int | None = -1, logits_soft_cap: float | None = None,
    sm_scale: float | None = None, rope_scale: float | None = None, rope_theta: float | None = None,
    q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None, o_dtype: torch.dtype | None = None,
    out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False, lse_base: str = "log2",
    lse_layout: str = "NH", **options: Any,
) -> Any:  # fmt: skip
    """`tensors` and `options` go to the operator as they are."""
    o_dtype = out.dtype if out is not None else o_dtype
    if o_dtype is not None and o_dtype.itemsize == 1:
        raise UnsupportedError(f"neve's attention does not write {o_dtype}")
    q = widened(q, torch.float16 if o_dtype == torch.float16 else torch.bfloat16)
    scale = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    if isinstance(q_scale, Tensor):
        q = (q * q_scale.reshape(-1, 1)).to(q.dtype)
    elif q_scale is not None:
        scale *= q_scale

    wants_lse = return_lse or lse is not None
    if as_choice("pos_encoding_mode", pos_encoding_mode, ("NONE", "ROPE_LLAMA", "ALIBI")) == "ROPE_LLAMA":
        options |= {"rope_theta": rope_theta or 1e4, "rope_scale": rope_scale or 1.0}
    elif pos_encoding_mode == "ALIBI":
        # FlashInfer's bias is signed and counts from the first query. Only with a causal mask does that cancel.
        slopes = _alibi_slopes(q.shape[-2], q.device)
        if causal and not (logits_soft_cap or wants_lse):
            options["alibi_slopes"] = slopes
        elif operator is neve.attention and not logits_soft_cap:
            options["mask"] = _signed_bias(slopes, q.shape[1], tensors[0].shape[1], options["mask"])
        else:
            raise UnsupportedError("pos_encoding_mode 'ALIBI' needs a causal mask, no soft cap and no LSE")

    converts = o_dtype not in (None, q.dtype)
    window = tuple(None if side is None or side < 0 else side for side in (window_left, window_right))
    results = operator(
        q, *tensors, causal=causal, scale=scale, window=window,
        softcap=logits_soft_cap, k_scale=k_scale, v_scale=v_scale, return_lse=wants_lse, out=None if converts else out,
        **options,
    )  # fmt: skip
    result, natural = results if wants_lse else (results, None)
    if converts:
        result = result.to(o_dtype) if out is None else out.copy_(result)
    if natural is not None:
        lse = convert_lse(natural, lse, lse_base, lse_layout)
    return (result, lse) if return_lse else result


def convert_lse(natural: Tensor, out: Tensor | None, base: str = "log2", layout: str = "NH") -> Tensor:
    factor = LOG2_E if as_choice("lse_base", base, ("log2", "ln")) == "log2" else 1
    if as_choice("lse_layout", layout, ("NH", "HN")) == "HN":
        natural = natural.mT.contiguous()
    if out is not None and (out.shape, out.dtype) != (natural.shape, natural.dtype):
        raise ValueError(f"lse must be float32 of shape {list(natural.shape)}, not {out.dtype} of {list(out.shape)}")
    return torch.mul(natural, factor, out=natural if out is None else out)


def attend_one_page(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """One request through the paged operator, which has the decode kernel and the quantised caches."""
    numbers = torch.arange(0, 2 * max(len(k), 1), max(len(k), 1), dtype=torch.int32, device=q.device)
    for name in ("k_block_scales", "v_block_scales"):
        if name in options:
            options[name] = _as_one_page(options[name][:, 0])
    return attend(neve.paged_attention, q, _as_one_page(k), _as_one_page(v), numbers[None, :1], numbers[1:], **options)


def _as_one_page(x: Tensor) -> Tensor:
    return x[None] if len(x) else x[:, None]


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    whole, head = 1 << heads.bit_length() - 1, torch.arange(heads, device=device)
    return torch.exp2(-8 / whole * torch.where(head < whole, head + 1, head - whole + 0.5))


def _signed_bias(slopes: Tensor, queries: int, keys: int, is_visible: Tensor | None) -> Tensor:
    distances = torch.arange(keys, device=slopes.device) - torch.arange(queries, device=slopes.device)[:, None]
    bias = slopes[:, None, None] * distances
    return bias if is_visible is None else bias.where(is_visible, -torch.inf)
