"""The function that transformers calls in each attention layer."""

import functools
import inspect
import sys
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import neve
from neve.nn.serving import needs_gradients
from neve.ops.attention.adapting import pad_head_dim, served_mask
from neve.ops.attention.kernels import WIDEST_DIFFERENTIATED_HEAD
from neve.runtime.tensors import follow_autocast
from neve.transformers import packing
from neve.transformers.masks import LazyMask, StepMask, Visibility


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """As in eager attention, the mask says what a query sees. Without one, the layer says if it is causal.

    `s_aux` is a sink for each head, and `sinks` one for each query, `[batch, heads, queries, 1]`.
    """
    if others.get("block_indices") is not None:
        raise neve.UnsupportedError(f"{type(module).__name__} passes block_indices, which neve's attention cannot take")

    q, k, v = (follow_autocast(x).transpose(1, 2) for x in (query, key, value))
    q = q.expand(len(k), -1, -1, -1) if len(q) == 1 else q  # Learned queries are shared by the batch.
    options: dict[str, Any] = {"scale": q.shape[-1] ** -0.5 if scaling is None else scaling, "softcap": softcap}
    if isinstance(attention_mask, StepMask):
        if q.shape[1] != 1 or dropout or any(x is not None for x in (position_bias, indices, sinks)):
            raise neve.UnsupportedError(f"{type(module).__name__} does more than attend to its cache")
        return attention_mask.attend(q[:, 0].contiguous(), k, v, sinks=s_aux, **options)[:, None], None
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    seen = _visibility(attention_mask, is_causal)
    samples = _find_samples(q, k, attention_mask, seen, is_causal, others)
    overlays = [overlay for overlay in (position_bias, _selected_keys(indices, k.shape[1])) if overlay is not None]

    on_neve = not _has_wide_dtype(q) and _can_train(q, k, v, dropout, position_bias, seen.mask)
    is_ragged = on_neve and not overlays and samples is not None and samples.offsets is not None
    for overlay in overlays + ([] if samples is None or is_ragged else [samples.as_mask()]):
        seen = seen.narrowed(overlay)
    if not on_neve:
        sinks = sinks if s_aux is None else s_aux[:, None, None]
        return _attend_by_torch(q, k, v, seen, dropout, sinks=sinks, **options), None

    width, (q, k, v) = v.shape[-1], map(pad_head_dim, (q, k, v))
    options |= {"causal": seen.causal, "window": (seen.window_left, None), "sinks": s_aux}
    options["return_lse"] = sinks is not None
    if is_ragged:
        assert samples is not None and samples.offsets is not None
        results = neve.ragged_attention(
            q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), samples.offsets, samples.offsets, **options
        )
    else:
        results = neve.attention(q, k, v, mask=served_mask(seen.mask, q), **options)
    out = (results if sinks is None else results[0]).view(*q.shape[:-1], v.shape[-1])[..., :width]
    if sinks is not None:  # The keys keep their share of a softmax that has one more logit.
        out = (out * torch.sigmoid(results[1].view(*q.shape[:-1], 1) - sinks.transpose(1, 2))).to(out.dtype)
    return out.contiguous(), None


@functools.cache
def obstacle_to_attention(model_class: Any) -> str | None:
    """Read from the model's source, as transformers itself does. One without a source is tried."""
    try:
        source = inspect.getsource(sys.modules[model_class.__module__])
    except (KeyError, OSError, TypeError):
        return None
    if not model_class._can_set_attn_implementation() or "_CLASSES[config._attn_implementation]" in source:
        return "computes attention by itself"
    # Nothing has then checked that its layers say rightly whether they are causal.
    if not any(getattr(model_class, f"_supports_{name}") for name in ("sdpa", "flash_attn", "flex_attn")):
        return "supports no other attention than eager"
    return "selects blocks of keys, which neve's attention cannot" if "block_indices=" in source else None


def _has_wide_dtype(q: Tensor) -> bool:
    """The kernels are 16-bit ones, and a model that was loaded wider is not rounded behind its user's back."""
    if (is_wide := q.is_cuda and q.itemsize != 2) and not torch.compiler.is_compiling():
        warnings.warn(
            f"neve's attention takes bfloat16 or float16 on a GPU, so this {q.dtype} model runs torch's: load it in "
            "16 bits, or use torch.autocast",
            stacklevel=1,
        )
    return is_wide


def _can_train(q: Tensor, k: Tensor, v: Tensor, dropout: float, *biases: Tensor | None) -> bool:
    """Whether neve has all that training asks of this call. In inference it asks nothing."""
    is_too_wide = q.is_cuda and max(q.shape[-1], v.shape[-1]) > WIDEST_DIFFERENTIATED_HEAD and needs_gradients(q, k, v)
    return not (dropout or is_too_wide or needs_gradients(*biases))


def _visibility(mask: Tensor | None, is_causal: bool) -> Visibility:
    if isinstance(mask, LazyMask):
        # The model may have written to the mask that was built for it.
        return mask.visibility if mask.built is None else Visibility(mask=mask.built)
    return Visibility(causal=is_causal and mask is None, mask=mask)


def _find_samples(
    q: Tensor, k: Tensor, mask: Tensor | None, seen: Visibility, is_causal: bool, others: dict[str, Any]
) -> packing.Packing | None:
    (batch, tokens), offsets, positions = q.shape[:2], others.get("cu_seq_lens_q"), others.get("position_ids")
    if offsets is not None:
        if k.shape[1] != tokens:
            raise neve.UnsupportedError(
                f"packed samples (cu_seq_lens_q) need as many keys as queries, not {k.shape[1]}"
            )
        return packing.from_offsets(offsets, batch, tokens, seen)
    # A mask of the caller's own says all that is to be said.
    if positions is None or not isinstance(mask, LazyMask) or not (is_causal or mask.visibility.causal):
        return None
    if not 1 < tokens == k.shape[1] or positions.dim() != 2 or positions.shape[1] != tokens:
        return None
    if mask.packing is None or mask.packing[0] is not positions:  # Only the first layer waits for the GPU.
        mask.packing = positions, packing.from_positions(positions, batch, mask.visibility)
    found: packing.Packing | None = mask.packing[1]
    return found if found is None or mask.built is None else found._replace(offsets=None)


def _selected_keys(indices: Tensor | None, keys: int) -> Tensor | None:
    """Sparse attention's `[batch, queries, top_k]` choices as a mask. A negative one chooses nothing."""
    if indices is None:
        return None
    chosen = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    return chosen.scatter_(-1, indices.long().masked_fill(indices < 0, keys), True)[:, None, :, :keys]


def _attend_by_torch(
    q: Tensor, k: Tensor, v: Tensor, seen: Visibility, dropout: float, scale: float, softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    group, (queries, keys) = q.shape[2] // k.shape[2], (q.shape[1], k.shape[1])
    q, k, v = q.transpose(1, 2), *(x.transpose(1, 2).repeat_interleave(group, 1) for x in (k, v))
    if not softcap and sinks is None:
        if seen.mask is None and seen.window_left is None and (queries == keys or not seen.causal):
            out = F.scaled_dot_product_attention(q, k, v, None, dropout, seen.causal, scale=scale)
        else:
            mask = seen.as_one_mask(queries, keys, q.device)
            mask = mask if mask.dtype == torch.bool else mask.to(q.dtype)
            out = F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
        return out.transpose(1, 2).contiguous()
    logits = q @ k.mT * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    mask, lowest = seen.as_one_mask(queries, keys, q.device), torch.finfo(q.dtype).min
    logits = logits.masked_fill(~mask, lowest) if mask.dtype == torch.bool else (logits + mask).clamp(min=lowest)
    if sinks is not None:
        logits = torch.cat([logits, sinks.to(q.dtype).expand(*logits.shape[:-1], 1)], -1)
    return (F.dropout(logits.softmax(-1)[..., :keys], dropout) @ v).transpose(1, 2).contiguous()
