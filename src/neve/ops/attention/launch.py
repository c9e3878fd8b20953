"""Runs attention's kernels on torch's tensors."""

from typing import Any

import torch
from torch import Tensor

from neve.ops.attention import dispatch
from neve.ops.attention.call import Constants, Inputs
from neve.runtime.launch import find_card, find_launch
from neve.runtime.rules import Allocation
from neve.runtime.shortcuts import empty_on_current_gpu
from neve.runtime.tensors import aligned, dtype_name, layout_of

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]
"""Of q, k, v and the sinks; the last is empty if there are none."""


def attend(x: Inputs[Tensor], c: Constants, out: Tensor, lse: Tensor | None) -> None:
    if out.numel() == 0:
        return
    written = aligned(out)
    for launch in dispatch.forward_launches(x := _aligned(x), c, find_card(out.get_device())):
        _run(launch, x, written, lse)
    if written is not out:
        out.copy_(written)


class Prepared:
    """`attend` for calls of one signature, on the current GPU."""

    def __init__(self, x: Inputs[Tensor], c: Constants, needs_gradients: bool) -> None:
        self.constants, self.needs_gradients, device = c, needs_gradients, x.q.get_device()
        self._out = layout_of(Allocation(x.out_shape(), dtype_name(x.q)))
        self._lse = layout_of(Allocation(x.q.shape[:-1], "float32"))
        self._launches = [
            (find_launch(kernel, device, **variant).function, inputs, [a and layout_of(a) for a in scratch], scalars)
            for kernel, variant, inputs, scratch, scalars in dispatch.forward_launches(x, c, find_card(device))
        ]

    def attend(self, x: Inputs[Tensor], out: Tensor | None, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        out = empty_on_current_gpu(*self._out) if out is None else out
        lse = empty_on_current_gpu(*self._lse) if with_lse else None
        for function, inputs, scratch, scalars in self._launches:
            function(*inputs(x), out, lse, *[own and empty_on_current_gpu(*own) for own in scratch], *scalars)
        return out, lse


def differentiate(
    x: Inputs[Tensor], c: Constants, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, deterministic: bool
) -> Gradients:
    d_out = aligned(d_out if d_out.stride(-1) == 1 else d_out.contiguous())
    x, card, masses = _aligned(x), find_card(out.get_device()), None
    if forward := dispatch.masses_launch(x, c, card):
        masses = _run(forward, x, torch.empty_like(out), torch.empty_like(lse))[-1]
    results = out, lse, d_out, None if d_lse is None else d_lse.contiguous(), masses
    dq, dk, dv, stats, *_ = _run(dispatch.backward_launch(x, c, card, deterministic), x, *results)
    if dk.shape != x.k.shape:
        dk, dv = (parts.unflatten(-2, (x.k.shape[-2], -1)).sum(-2) for parts in (dk, dv))
    if x.sinks is None:
        return dq, dk, dv, dq.new_empty(0)
    weights = torch.exp(x.sinks.float() - lse).masked_fill(lse.isneginf(), 0)
    return dq, dk, dv, -(weights * stats[..., 1]).flatten(0, -2).sum(0).to(x.sinks.dtype)


def _aligned(x: Inputs[Tensor]) -> Inputs[Tensor]:
    """Caches are too large to copy, and have been checked."""
    if x.page_table is None:
        return x._replace(q=aligned(x.q), k=aligned(x.k), v=aligned(x.v))
    return x._replace(q=aligned(x.q), q_tail=None if x.q_tail is None else aligned(x.q_tail))


def _run(launch: dispatch.Launch, x: Inputs[Tensor], *results: Tensor | None) -> list[Any]:
    allocated = [own and x.q.new_empty(own.shape, dtype=getattr(torch, own.dtype)) for own in launch.allocations]
    function = find_launch(launch.kernel, x.q.get_device(), **launch.variant).function
    function(*launch.inputs(x), *results, *allocated, *launch.scalars)
    return allocated
