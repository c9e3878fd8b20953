"""Continuous batching (`generate_batch`) on neve's attention. The scheduler and the paged cache are transformers'."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import neve
from neve.transformers import NAME as PLAIN_NAME
from neve.transformers.attention import attend
from neve.transformers.masks import make_mask

NAME = "neve_paged"
"""A model has it while it batches."""
_BLOCK_TABLE_CHECKS = "ensure_block_table_is_available", "ensure_decode_fast_path_is_available"


def enable() -> None:
    """transformers has no registry for this: it keeps block tables and CUDA graphs for names that contain "flash"."""
    from transformers import AttentionInterface, AttentionMaskInterface, ContinuousBatchingManager, masking_utils
    from transformers.generation.continuous_batching import initialization, input_outputs

    AttentionInterface.register(NAME, torch.compiler.disable(attend_in_batch))
    # Releases that do not skip the masks of a batch themselves would make one of all its tokens by all.
    if hasattr(masking_utils, "PagedAttentionCache"):
        AttentionMaskInterface.register(NAME, make_mask)
    settings: Any = initialization
    manager: Any = ContinuousBatchingManager
    switch, is_flash = manager.switch_to_cb_friendly_attn, settings.is_flash_attention_requested
    check_name = next(filter(vars(settings).get, _BLOCK_TABLE_CHECKS), _BLOCK_TABLE_CHECKS[0])
    check_block_tables: Callable[..., None] = getattr(settings, check_name)

    @functools.wraps(switch)
    def switch_attention(self: Any, model: Any, *arguments: Any, **options: Any) -> None:
        if model.config._attn_implementation != PLAIN_NAME:
            return switch(self, model, *arguments, **options)  # type: ignore[no-any-return]
        is_too_wide = model.device.type == "cuda" and model.dtype.itemsize != 2
        model.set_attn_implementation("sdpa" if is_too_wide else NAME)
        if is_too_wide:
            switch(self, model, *arguments, **options)
        self._original_attn_impl = PLAIN_NAME

    def needs_no_mask(config: Any = None, *arguments: Any, **options: Any) -> bool:
        is_ours = getattr(config, "_attn_implementation", None) == NAME and not arguments and not options
        return is_ours or is_flash(config, *arguments, **options)

    def check_unless_ours(config: Any, *arguments: Any, **options: Any) -> None:
        """Windows and latents have no block tables, so there transformers may turn them off as for any other name."""
        kinds = getattr(config, "layer_types", None) or [_window_of(config, 0) or "full_attention"]
        if config._attn_implementation != NAME or set(kinds) != {"full_attention"} or hasattr(config, "kv_lora_rank"):
            check_block_tables(config, *arguments, **options)

    manager.switch_to_cb_friendly_attn = switch_attention
    settings.is_flash_attention_requested = needs_no_mask
    setattr(settings, check_name, check_unless_ours)
    for buffers in input_outputs.ContinuousBatchingIOs, input_outputs.ContinuousBatchingAsyncIOs:
        _order_streams(buffers)


def _order_streams(buffers: Any) -> None:
    """transformers fills a step's buffers on the current stream, and reads them on others that may not wait for it.

    On a GPU that other work keeps busy, the step would then run on stale inputs.
    """
    get_inputs = buffers.get_model_kwargs

    @functools.wraps(get_inputs)
    def get_inputs_in_order(self: Any, *arguments: Any, **options: Any) -> Any:
        first = getattr(self, "h2d_stream", self.compute_stream)
        if first is not None:
            first.wait_stream(torch.accelerator.current_stream(first.device))
        return get_inputs(self, *arguments, **options)

    buffers.get_model_kwargs = get_inputs_in_order


def attend_in_batch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, scaling: float | None = None,
    softcap: float | None = None, s_aux: Tensor | None = None, **batch: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """The tensors are `[1, heads, tokens, head dim]`, with the tokens of all requests end to end."""
    if batch.get("cu_seq_lens_k") is None:
        if attention_mask is None:
            raise neve.UnsupportedError("the model is in use by continuous batching, which must be stopped first")
        return attend(module, query, key, value, attention_mask, scaling=scaling, softcap=softcap, s_aux=s_aux, **batch)
    for name in ("position_bias", "indices", "block_indices", "sinks"):
        if batch.get(name) is not None:
            raise neve.UnsupportedError(f"{type(module).__name__} passes {name}, which continuous batching cannot take")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    window, offsets, table = (
        _window_of(module.config, module.layer_idx),
        batch["cu_seq_lens_k"],
        batch.get("block_table"),
    )
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    options["window"] = None if window is None else (window - 1, None)
    if isinstance(offsets, dict):
        offsets = offsets["sliding_attention" if window else "full_attention"]
    caches = batch.get("k_cache"), batch.get("v_cache")
    # Before transformers 5.27 it is the attention function that updates the cache, and not the layer.
    if (cache := batch.get("cache")) is not None and table is None:
        k, v = cache.update(key, value, module.layer_idx, batch["read_index"], batch["write_index"])
    elif cache is not None and table is not None:
        group, index = cache.layer_index_to_group_indices[module.layer_idx]
        table = table[group]
        caches = tuple(x[index].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))

    if table is None:
        return neve.ragged_attention(q, k, v, batch["cu_seq_lens_q"], offsets, causal=True, **options)[None], None
    k_cache, v_cache = caches
    assert k_cache is not None and v_cache is not None
    # In one pool the pages of keys and of values take turns, and each cache is a view of them all.
    stride = 2 if v_cache.data_ptr() == k_cache[1:].data_ptr() else 1
    k_cache, v_cache = k_cache[::stride], v_cache[::stride]
    # The later layers of a step take the first one's places. A step that is recorded as a CUDA graph runs twice.
    known = vars(batch["cu_seq_lens_q"]).setdefault("_neve_places", {})
    last_layer, places = known.get(table.data_ptr(), (module.layer_idx, None))
    if module.layer_idx <= last_layer:
        places = _find_places(table[: len(q)] // stride, offsets, k_cache.shape[1])
    known[table.data_ptr()] = module.layer_idx, places
    table, lengths, slots = places
    neve.append_kv_(k_cache, v_cache, k, v, slots)
    return neve.paged_attention(q, k_cache, v_cache, table, lengths, **options)[None], None


def _window_of(config: Any, layer: int) -> int | None:
    """As the paged cache reads it from the configuration. Not every layer passes its window on."""
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    return window or None if kinds is None or kinds[layer] == "sliding_attention" else None


def _find_places(table: Tensor, offsets: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The table, each request's length, and the slot of its one new token. A request without keys is padding."""
    lengths = offsets.diff()[: len(table)]
    last = (lengths - 1).clamp(min=0)
    pages = table.gather(1, (last // page_size).long()[:, None])[:, 0]
    return table, lengths, (pages * page_size + last % page_size).masked_fill_(lengths <= 0, -1)
