"""The INT4 layouts of other libraries' checkpoints. All hold eight unsigned codes in an int32, the first lowest."""

from typing import NamedTuple

import torch
from torch import Tensor

from neve.build.errors import UnsupportedError
from neve.build.own import SERVED_FLOATS
from neve.ops.quant.formats import PACKED_RUN
from neve.ops.quant.pack_weight import pack_weight
from neve.ops.quant.quantized import Quantized
from neve.ops.quant.reference import join_nibbles
from neve.runtime import tensors
from neve.runtime.rules import INDICES, as_choice, as_count, ceil_div, check_axes, check_dtype, check_shape

AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Column j of a word's eight is this nibble."""


class _Layout(NamedTuple):
    weight_axes: tuple[str, str]
    nibbles: tuple[int, ...] = tuple(range(8))
    zero_offset: int = 0
    """What each word of zero points lacks."""


_LAYOUTS = {
    "awq": _Layout(("K", "N / 8"), AWQ_NIBBLES),
    "gptq": _Layout(("K / 8", "N"), zero_offset=0x11111111),
    "gptq_v2": _Layout(("K / 8", "N")),
    "compressed-tensors": _Layout(("N", "K / 8")),
}


def unpack_words(words: Tensor, nibbles: tuple[int, ...]) -> Tensor:
    """Each word of a row as eight columns of uint8."""
    return torch.stack([(words >> 4 * nibble & 15).to(torch.uint8) for nibble in nibbles], -1).flatten(-2)


def read_checkpoint(
    layout: str, weight: Tensor, scale: Tensor, zeros: Tensor | None, group_size: int | None, g_idx: Tensor | None
) -> Quantized:
    axes, nibbles, zero_offset = _LAYOUTS[as_choice("layout", layout, _LAYOUTS)]
    with torch.no_grad():
        arrays = tensors.describe({"weight": weight, "scale": scale}, {"zeros": zeros, "g_idx": g_idx})
    k_first = axes[0] != "N"
    check_dtype(arrays["weight"], ["int32"])
    check_axes(arrays["weight"], *axes)
    check_dtype(arrays["scale"], SERVED_FLOATS)
    check_axes(arrays["scale"], *(("groups", "N") if k_first else ("N", "groups")))

    codes = (
        unpack_words(weight, nibbles).T if layout == "awq" else unpack_words(weight.T if k_first else weight, nibbles)
    )
    (n, k), groups = codes.shape, scale.shape[0 if k_first else 1]
    order = slice(None, None, 1 if k_first else -1)
    check_shape(arrays["scale"], [groups, n][order], f"in {layout}, weight stands for N = {n} and K = {k}")
    group_size = _group_size(k, groups, group_size)
    # Without act-order, compressed-tensors may leave -1 throughout.
    if g_idx is not None and g_idx.numel() > 0 and (g_idx != -1).any():
        check_dtype(arrays["g_idx"], INDICES)
        check_shape(arrays["g_idx"], [k], "one for each column")
        if not torch.equal(g_idx.long(), torch.arange(k, device=g_idx.device) // group_size):
            raise UnsupportedError(f"g_idx must be column // {group_size}: act-order (desc_act) is not served")
    if zeros is not None:
        check_dtype(arrays["zeros"], ["int32"])
        check_shape(arrays["zeros"], [groups, ceil_div(n, 8)][order], "eight of N in a word")
        zeros = unpack_words((zeros if k_first else zeros.T) + zero_offset, nibbles)[:, :n].T
    scale = (scale.T if k_first else scale).detach().float()
    data = join_nibbles(codes).contiguous()
    return pack_weight(Quantized(data, scale, format="int4", block=(1, group_size), zeros=zeros))


def _group_size(k: int, groups: int, given: int | None) -> int:
    if given is None:
        size = k // max(groups, 1)
        if groups != 1 and (size * groups != k or size.bit_count() != 1):
            raise ValueError(f"group_size must be given: K = {k} is not {groups} groups times a power of two")
    else:
        size = k if given == -1 else as_count("group_size", given)
    if size == 0 or ceil_div(k, size) != groups:
        raise ValueError(f"scale has {groups} groups, which K = {k} in groups of {size} does not make")
    if k % PACKED_RUN != 0 or size % PACKED_RUN != 0:
        raise UnsupportedError(f"K and the group size must be multiples of {PACKED_RUN}, not {k} and {size}")
    return size
