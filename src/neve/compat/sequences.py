"""The batches of the libraries for recurrent layers, as neve's packed tokens and pool of states."""

from typing import Any

import torch
from torch import Tensor

from neve.compat.batches import even_offsets


def packed(x: Tensor) -> Tensor:
    """`[batch, length, ...]` as tokens, with the last dimension contiguous."""
    x = x.flatten(0, 1)
    return x if x.stride(-1) == 1 else x.contiguous()


def requests_of(x: Tensor, offsets: Tensor | None = None) -> dict[str, Any]:
    """The requests of `[batch, length, ...]`, each with a slot of its own. With `offsets` the batch must be 1."""
    batch, length = x.shape[:2]
    if offsets is not None and batch != 1:
        raise ValueError(f"packed sequences must come as a batch of 1, not of {batch}")
    if offsets is None and length != 1:
        offsets = even_offsets(batch, length, x.device)
    return {
        "slots": torch.arange(batch if offsets is None else len(offsets) - 1, device=x.device),
        "q_offsets": offsets,
    }


def offsets_of_runs(seq_idx: Tensor) -> Tensor:
    """Where each run of equal numbers starts in `[batch, length]`, and where the last ends. It waits for the GPU."""
    starts = torch.nn.functional.pad(seq_idx.diff() != 0, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0]


def new_states(initial: Tensor | None, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """A pool in float32 that the call may change."""
    if initial is None:
        return like.new_zeros(shape, dtype=torch.float32)
    return initial.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def delta_gates(
    g: Tensor, beta: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, beta_is_logit: bool
) -> dict[str, Any]:
    """With `a_log`, g is raw. neve takes both gates raw, or neither."""
    if a_log is None:
        return {"g": g, "beta": beta.float().sigmoid() if beta_is_logit else beta}
    dt_bias = None if dt_bias is None else dt_bias.view(g.shape[1:])
    if beta_is_logit:
        return {"g": g, "beta": beta, "a_log": a_log.flatten(), "dt_bias": dt_bias}
    steps = torch.nn.functional.softplus(g.float() if dt_bias is None else g.float() + dt_bias)
    return {"g": -a_log.float().exp().view(-1, *[1] * (g.dim() - 2)) * steps, "beta": beta}
