"""Merges attention over two sets of keys."""

import torch
from torch import Tensor

from neve.ops.attention import rules
from neve.ops.attention.kernels import MERGE_ATTENTION
from neve.ops.attention.reference import softmax
from neve.runtime import tensors
from neve.runtime.launch import find_launch
from neve.runtime.library import define_op


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """The output and LSE of attention over the keys of both `a` and `b`.

    Outputs are `[..., head dim]`; an LSE is `[...]`, a natural logarithm in float32.
    A row whose LSE is -inf adds nothing, whatever its output holds.
    """
    arrays = tensors.describe({"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}, {})
    rules.check_merge_attention(arrays, tensors.needs_kernel(out_a))
    tensors.check_rows(out_a=out_a, out_b=out_b)
    out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
    _OP(out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


def _reference(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor) -> None:
    dtype = torch.promote_types(out.dtype, torch.float32)
    lses = torch.stack([lse_a, lse_b], dim=-1).to(dtype)
    outs = torch.stack([out_a, out_b], dim=-2).to(dtype).masked_fill(lses.isneginf()[..., None], 0)
    weights, merged_lse = softmax(lses)
    out.copy_((weights[..., None] * outs).sum(-2))
    lse.copy_(merged_lse)


def _launch(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor) -> None:
    if out.numel() == 0:
        return
    heads = lse.shape[-1] if lse.dim() else 1
    arguments = []
    for state_out, state_lse in ((out_a, lse_a), (out_b, lse_b), (out, lse)):
        arguments += [tensors.aligned(state_out.reshape(-1, heads, out.shape[-1])), state_lse.reshape(-1, heads, 1)]
    find_launch(MERGE_ATTENTION, out.get_device(), dtype=tensors.dtype_name(out)).function(*arguments)


_OP = define_op(
    "merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, Tensor(b!) lse) -> ()",
    cpu=_reference,
    cuda=_launch,
)
