"""The rotation in plain PyTorch."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns as many pairs of each row of x as there are angles, and leaves the columns after them."""
    pairs = cos.shape[-1]
    turning, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else (turning[..., :pairs], turning[..., pairs:])
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned, rest], -1)


def rotate_tokens(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, axes: Tensor | None, interleaved: bool
) -> Tensor:
    """x is [..., tokens, heads, width]. A position outside the table leaves its token as it is."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if positions is None:
        return rotate(x, cos[..., None, :], sin[..., None, :], interleaved)
    if len(cos) == 0:
        return x
    if axes is not None:
        own_axes = axes.clamp(0, len(positions) - 1)
        of_pairs = positions[own_axes].movedim(0, -1).long().unsqueeze(-2)
        at = of_pairs.clamp(0, len(cos) - 1), torch.arange(len(axes))
        turns = (at[0] == of_pairs) & (own_axes == axes)
        return rotate(x, cos[at].where(turns, 1), sin[at].where(turns, 0), interleaved)
    rows = positions.clamp(0, len(cos) - 1)
    return rotate(x, cos[rows, None], sin[rows, None], interleaved).where((rows == positions)[..., None, None], x)
