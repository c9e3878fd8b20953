"""`mamba_ssm.ops.triton.selective_state_update`"""

import torch
from torch import Tensor

import neve


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    if not dt_softplus:
        raise neve.UnsupportedError("neve's scan needs dt_softplus=True")
    if state.dim() != 4:
        raise neve.UnsupportedError(
            "neve has Mamba-2's scan, whose state is [batch, heads, dim, dstate], and not Mamba-1's"
        )
    slots = torch.arange(len(x), device=x.device) if state_batch_indices is None else state_batch_indices
    b, c = (own if own.dim() == 3 else own[:, None] for own in (B, C))
    out = neve.selective_scan_(
        x, _of_heads("dt", dt), _of_heads("A", _of_heads("A", A)), b, c, state, slots, exponentiated=True,
        d=None if D is None else _of_heads("D", D), dt_bias=None if dt_bias is None else _of_heads("dt_bias", dt_bias),
    )  # fmt: skip
    return out if z is None else neve.gated_rms_norm(out, z, normalize=False, out=out)


def _of_heads(name: str, expanded: Tensor) -> Tensor:
    if expanded.stride(-1) != 0 and expanded.shape[-1] != 1:
        raise neve.UnsupportedError(f"{name} must be expanded from one number for each head, as in Mamba-2")
    return expanded[..., 0]
