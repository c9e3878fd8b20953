"""What the plan-and-run wrappers share.

neve needs no plan, so theirs only keeps the indices on the device, without waiting for it, and notes the options.
Engines read and write several of the attributes whose names start with an underscore.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import neve
from neve.build.errors import UnsupportedError
from neve.compat.batches import offsets_of
from neve.compat.flashinfer.attend import (
    KvCache,
    Scale,
    as_dtype,
    attend,
    block_scales,
    positional_scales,
    screen,
    split_cache,
)
from neve.compat.refusals import lacks
from neve.ops.extras.packbits import packbits
from neve.runtime.checks import as_choice


class Buffers:
    """Index tensors on the workspace's device. For CUDA graphs they stay in the caller's buffers."""

    def __init__(self, workspace: Tensor, use_cuda_graph: bool, backend: str, **buffers: Tensor | None) -> None:
        if use_cuda_graph and (absent := [name for name, buffer in buffers.items() if buffer is None]):
            raise ValueError(f"use_cuda_graph needs a buffer for {' and for '.join(absent)}")
        self.device, self._use_cuda_graph, self._backend = workspace.device, use_cuda_graph, backend
        self.reset_workspace_buffer(workspace, workspace.new_empty(0))
        self._pin_memory_int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        vars(self).update({f"_{name}_buf": buffer if use_cuda_graph else None for name, buffer in buffers.items()})
        self._is_planned = False

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._use_cuda_graph

    @property
    def _cached_module(self) -> SimpleNamespace:
        """SGLang replans a captured wrapper through FlashInfer's compiled module, after three workspaces."""
        return SimpleNamespace(plan=lambda *arguments: self._replan(*arguments[3:6]))

    def _replan(self, qo_indptr: Tensor, kv_indptr: Tensor, kv_lens: Tensor) -> None:
        raise UnsupportedError(lacks(f"{type(self).__name__}._cached_module.plan"))

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Neither is used."""
        self._float_workspace_buffer, self._int_workspace_buffer = float_workspace_buffer, int_workspace_buffer

    def end_forward(self) -> None:
        """There is nothing to release."""

    def _keep(self, **indices: Tensor) -> None:
        if self._use_cuda_graph:
            self._check_fit(**indices)
        for name, values in indices.items():
            staged = self._staged(values)
            if self._use_cuda_graph:
                getattr(self, f"_{name}_buf")[: len(values)].copy_(staged, non_blocking=True)
            else:
                setattr(self, f"_{name}_buf", staged.to(self.device, non_blocking=True))

    def _check_fit(self, **indices: Tensor) -> None:
        for name, values in indices.items():
            room = len(getattr(self, f"_{name}_buf"))
            if len(values) > room or (len(values) < room and not name.endswith(("indices", "mask"))):
                raise ValueError(f"{name} has {len(values)} entries, but with use_cuda_graph its buffer has {room}")

    def _staged(self, values: Tensor) -> Tensor:
        """The caller may overwrite a host tensor as soon as the plan returns."""
        if not values.is_cpu:
            return values
        return torch.empty_like(values, pin_memory=self.device.type == "cuda").copy_(values)

    def _check_planned(self) -> None:
        if not self._is_planned:
            raise RuntimeError(f"{type(self).__name__} needs a call of plan() before run()")


class Wrapper(Buffers):
    _qo_indptr_buf: Any
    _custom_mask_buf: Any = None
    _mask_indptr_buf: Any = None
    _max_total_num_rows: int | None = None

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        backend: str,
        options: dict[str, Any],
        **buffers: Tensor | None,
    ) -> None:
        self._always_batch_invariant = bool(options.pop("batch_invariant", False))
        screen(options)
        super().__init__(workspace, use_cuda_graph, backend, **buffers)
        self._kv_layout = as_choice("kv_layout", kv_layout, ("NHD", "HND"))
        self._mask: dict[str, Tensor] = {}
        self._max_q_len: int | None = None

    def _set_options(
        self, causal: bool = False, pos_encoding_mode: str = "NONE", window_left: int = -1,
        logits_soft_cap: float | None = None, sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, window_right: int | None = -1, **others: Any,
    ) -> None:  # fmt: skip
        screen(others)
        self._pos_encoding_mode = as_choice("pos_encoding_mode", pos_encoding_mode, ("NONE", "ROPE_LLAMA", "ALIBI"))
        self._causal, self._window_left, self._logits_soft_cap = causal, window_left, logits_soft_cap or 0.0
        self._sm_scale, self._rope_scale, self._rope_theta = sm_scale, rope_scale, rope_theta
        self._window_right = window_right

    def _plan_options(
        self, *, o_data_type: str | torch.dtype | None = None, fixed_split_size: int | None = None,
        disable_split_kv: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        self._is_planned = False
        self._set_options(**options)
        self._o_dtype = as_dtype(o_data_type)
        self._batch_invariant = self._always_batch_invariant or disable_split_kv or (fixed_split_size or 0) > 0

    def _plan_queries(self, qo_indptr: Tensor) -> None:
        self._keep(qo_indptr=qo_indptr)
        self._max_q_len = max([0, *qo_indptr.diff().tolist()]) if qo_indptr.is_cpu else None

    def _plan_mask(self, custom_mask: Tensor | None, packed: Tensor | None, kv_lens: Tensor) -> None:
        self._mask = {}
        if (mask := packed if packed is not None else custom_mask) is None:
            return
        if self._use_cuda_graph and (self._custom_mask_buf is None or self._mask_indptr_buf is None):
            raise ValueError("a custom mask with use_cuda_graph needs custom_mask_buf and mask_indptr_buf")
        mask = self._staged(mask).to(self.device, non_blocking=True).flatten()
        bits = self._qo_indptr_buf.diff().long() * kv_lens.clamp(min=0)
        offsets = offsets_of((bits + 7) // 8)
        if packed is None:
            room = mask.new_empty(len(mask) // 8 + len(bits), dtype=torch.uint8)
            mask = packbits(mask, bitorder="little", offsets=offsets_of(bits), out_offsets=offsets, out=room)
        if self._use_cuda_graph and len(mask) > len(self._custom_mask_buf):
            mask = mask[: int(offsets[-1])]  # Only the device knows whether it fits.
        self._keep(custom_mask=mask, mask_indptr=offsets)
        self._mask = {"packed_mask": self._custom_mask_buf, "mask_offsets": self._mask_indptr_buf}

    def _attend(
        self, operator: Any, q: Tensor, tensors: tuple[Tensor, ...], layout: dict[str, Any], *, q_scale: Scale = None,
        k_scale: Scale = None, v_scale: Scale = None, out: Tensor | None = None, lse: Tensor | None = None,
        return_lse: bool = False, lse_base: str = "log2", lse_layout: str = "NH", window_left: int | None = None,
        sinks: Tensor | None = None, sm_scale: float | None = None, **others: Any,
    ) -> Any:  # fmt: skip
        """Takes the keywords of `run`. Those in `layout` are the operator's."""
        screen(others)
        return attend(
            operator, q, *tensors, causal=self._causal and not self._mask, pos_encoding_mode=self._pos_encoding_mode,
            window_left=self._window_left if window_left is None else window_left, window_right=self._window_right,
            logits_soft_cap=self._logits_soft_cap, sm_scale=self._sm_scale if sm_scale is None else sm_scale,
            rope_scale=self._rope_scale, rope_theta=self._rope_theta, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
            o_dtype=self._o_dtype, out=out, lse=lse, return_lse=return_lse, lse_base=lse_base, lse_layout=lse_layout,
            sinks=sinks, max_q_len=self._max_q_len, batch_invariant=self._batch_invariant, **self._mask, **layout,
        )  # fmt: skip

    def run(self, *tensors: Any, **options: Any) -> Any:
        raise NotImplementedError

    def run_return_lse(self, *tensors: Any, **options: Any) -> Any:
        return self.run(*tensors, return_lse=True, **options)

    def _forward(
        self, tensors: tuple[Any, ...], *, q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None,
        return_lse: bool = False, **options: Any,
    ) -> Any:  # fmt: skip
        """The older `run`, whose options, given or not, replace the plan's."""
        self._set_options(**options)
        return self.run(*tensors, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    def forward(self, *tensors: Any, **options: Any) -> Any:
        raise NotImplementedError

    def forward_return_lse(self, *tensors: Any, **options: Any) -> Any:
        return self.forward(*tensors, return_lse=True, **options)


class PagedWrapper(Wrapper):
    _paged_kv_indptr_buf: Tensor
    _paged_kv_indices_buf: Tensor
    _paged_kv_last_page_len_buf: Tensor
    _kv_lens_buf: Any = None

    def _plan_pages(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, kv_heads: int, page_size: int,
        seq_lens: Tensor | None, in_buffers: bool = False,
    ) -> None:  # fmt: skip
        if len(indptr) != len(last_page_len) + 1:
            raise ValueError(f"indptr must have one entry more than the {len(last_page_len)} of last_page_len")
        pages = {"paged_kv_indptr": indptr, "paged_kv_indices": indices, "paged_kv_last_page_len": last_page_len}
        (self._check_fit if in_buffers else self._keep)(**pages)
        if seq_lens is None:
            seq_lens = self._paged_kv_last_page_len_buf.add(self._paged_kv_indptr_buf.diff() - 1, alpha=page_size)
        if self._kv_lens_buf is None:
            self._kv_lens_buf = torch.empty_like(self._paged_kv_last_page_len_buf)
        self._keep(kv_lens=seq_lens.flatten().int())
        self._page_shape = page_size, kv_heads

    def _replan(self, qo_indptr: Tensor, kv_indptr: Tensor, kv_lens: Tensor) -> None:
        """The caller has refreshed the other buffers."""
        self._keep(kv_lens=kv_lens[: len(self._paged_kv_last_page_len_buf)].int())

    def run(
        self, q: Tensor, paged_kv_cache: KvCache, *scales: Scale, kv_cache_sf: KvCache | None = None, **options: Any
    ) -> Any:
        self._check_planned()
        options |= positional_scales(q, scales, options)
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        if k.shape[1:3] != self._page_shape:
            raise ValueError(
                f"the plan has (page_size, num_kv_heads) = {self._page_shape}, but read as {self._kv_layout} the cache "
                f"has {tuple(k.shape[1:3])}"
            )
        layout = {"q_offsets": self._qo_indptr_buf, "page_offsets": self._paged_kv_indptr_buf}
        tensors = k, v, self._paged_kv_indices_buf, self._kv_lens_buf
        layout |= block_scales(kv_cache_sf, self._kv_layout)
        return self._attend(neve.paged_attention, q, tensors, layout, **options)
