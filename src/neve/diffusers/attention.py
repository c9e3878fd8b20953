"""The functions that diffusers calls for attention. Tensors are `[batch, tokens, heads, head dim]`."""

import functools
from typing import Any

import torch
from diffusers.models import attention_dispatch
from torch import Tensor

import neve
from neve.nn.serving import needs_gradients
from neve.ops.attention.adapting import served_mask
from neve.ops.attention.gradients import differentiate
from neve.ops.attention.kernels import WIDEST_DIFFERENTIATED_HEAD, WIDEST_HEAD
from neve.runtime.tensors import follow_autocast

BACKENDS: dict[Any, str] = {None: "neve", "8bit": "neve_8bit"}
"""By their precision."""


@functools.cache
def register_backends() -> None:
    """diffusers' registry is open, but takes only the members of an enumeration, which so gains two."""
    names: Any = attention_dispatch.AttentionBackendName
    for precision, name in BACKENDS.items():
        member = str.__new__(names, name)
        member._name_, member._value_ = name.upper(), name
        names._member_map_[name.upper()] = names._value2member_map_[name] = member
        names._member_names_.append(name.upper())
        attention_dispatch._AttentionBackendRegistry.register(member, supports_context_parallel=True)(
            _backend(precision)
        )


def _backend(precision: Any) -> Any:
    def attend(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False, return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Any:  # fmt: skip
        q, k, v = map(follow_autocast, (query, key, value))
        trains = needs_gradients(q, k, v)
        if dropout_p or needs_gradients(attn_mask) or not _fits_the_kernels(q, v, trains):
            options = attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse, _parallel_config
            return attention_dispatch._native_attention(q, k, v, *options)
        if attn_mask is not None and attn_mask.shape == (len(q), k.shape[1]):  # As diffusers' own back ends take it.
            attn_mask = attn_mask[:, None, None]
        own_precision = None if trains else precision
        if _parallel_config is None:
            return _attend(own_precision, None, q, k, v, attn_mask, 0.0, is_causal, scale, False, return_lse, False)
        if attn_mask is not None and _parallel_config.context_parallel_config.ring_degree > 1:
            raise neve.UnsupportedError("a ring would apply attn_mask to other ranks' keys: use ulysses_degree")
        return attention_dispatch._templated_context_parallel_attention(
            q, k, v, attn_mask, 0.0, is_causal, scale, enable_gqa, return_lse, backward_op=_differentiate,
            forward_op=functools.partial(_attend, own_precision), _parallel_config=_parallel_config,
        )  # fmt: skip

    return attend


def _fits_the_kernels(q: Tensor, v: Tensor, trains: bool) -> bool:
    widest = WIDEST_DIFFERENTIATED_HEAD if trains else WIDEST_HEAD
    return q.is_cpu or (
        q.is_cuda and q.itemsize == 2 and all(x.shape[-1] % 8 == 0 and x.shape[-1] <= widest for x in (q, v))
    )


def _attend(
    precision: Any, ctx: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
    return_lse: bool = False, _save_ctx: bool = True, _parallel_config: Any = None,
) -> Any:  # fmt: skip
    """After `precision` it has the arguments of a `forward_op` in context parallelism."""
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    mask = served_mask(attn_mask, q)
    if is_causal and q.shape[1] != k.shape[1]:  # In torch the first query is at the first key, and not the last.
        earlier = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril()
        is_added = mask is not None and mask.dtype != torch.bool
        mask = earlier if mask is None else mask.where(earlier, -torch.inf if is_added else False)
        is_causal = False
    options: dict[str, Any] = {"causal": is_causal, "mask": mask, "scale": scale}
    if not (return_lse or _save_ctx):
        return neve.attention(q, k, v, precision=precision, **options)
    out, lse = neve.attention(q, k, v, precision=precision, return_lse=True, **options)
    if _save_ctx:
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.neve_options = options
    return (out, lse) if return_lse else out


def _differentiate(ctx: Any, grad_out: Tensor, *unused: Any, **given: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A ring gives each of its turns other keys and values, with the whole ring's output and LSE."""
    saved = zip(("query", "key", "value", "out", "lse"), ctx.saved_tensors, strict=True)
    q, k, v, out, lse = (x if given.get(name) is None else given[name] for name, x in saved)
    return differentiate(q, k, v, out, lse.float(), grad_out, **ctx.neve_options)
