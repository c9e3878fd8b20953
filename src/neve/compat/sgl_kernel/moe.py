"""`sgl_kernel.moe`"""

import torch
from torch import Tensor

import neve
from neve.compat.refusals import refuse
from neve.ops.moe import for_peers


def moe_align_block_size(
    topk_ids: Tensor, num_experts: int, block_size: int, sorted_token_ids: Tensor, experts_ids: Tensor,
    num_tokens_post_pad: Tensor, *scratch: Tensor | bool, token_cnts_buffer: Tensor | None = None,
    cumsum_buffer: Tensor | None = None, pad_sorted_token_ids: bool = False,
) -> None:  # fmt: skip
    """The early form has two scratch tensors. The later has one, and counts id -1 among `num_experts`."""
    is_early = sum(isinstance(x, Tensor) for x in (*scratch, token_cnts_buffer, cumsum_buffer)) == 2
    for_peers.align_(
        topk_ids, sorted_token_ids, experts_ids, num_tokens_post_pad.view(-1), groups=num_experts, align=block_size,
        lowest_id=0 if is_early else -1,
    )  # fmt: skip


def topk_softmax(
    topk_weights: Tensor, topk_ids: Tensor, *arguments: Tensor | float | None, **options: Tensor | float | None
) -> None:
    """The early form has `token_expert_indices` before `gating_output`."""
    first = arguments[0] if arguments else options.get("token_expert_indices")
    is_early = isinstance(first, Tensor) and not first.is_floating_point()
    (_early_topk_softmax if is_early else _topk_softmax)(topk_weights, topk_ids, *arguments, **options)  # type: ignore[arg-type]


def _early_topk_softmax(
    weights: Tensor, ids: Tensor, token_expert_indices: Tensor, gating_output: Tensor, renormalize: bool = False
) -> None:
    _topk_softmax(weights, ids, gating_output, renormalize)
    token_expert_indices.copy_(torch.arange(ids.numel(), device=ids.device).view(ids.shape[::-1]).T)


def _topk_softmax(
    weights: Tensor, ids: Tensor, gating_output: Tensor, renormalize: bool = False, moe_softcapping: float = 0.0,
    correction_bias: Tensor | None = None,
) -> None:  # fmt: skip
    refuse(correction_bias=correction_bias)
    if moe_softcapping:
        gating_output = moe_softcapping * torch.tanh(gating_output.float() / moe_softcapping)
    for_peers.route_(weights, ids, gating_output, "softmax", renormalize, None)


def topk_sigmoid(
    topk_weights: Tensor, topk_ids: Tensor, gating_output: Tensor, renormalize: bool = False,
    correction_bias: Tensor | None = None,
) -> None:  # fmt: skip
    for_peers.route_(topk_weights, topk_ids, gating_output, "sigmoid", renormalize, correction_bias)


def moe_fused_gate(
    input_tensor: Tensor, bias: Tensor, num_expert_group: int, topk_group: int, topk: int,
    num_fused_shared_experts: int = 0, routed_scaling_factor: float = 0,
    apply_routed_scaling_factor_on_output: bool = False,
) -> list[Tensor]:  # fmt: skip
    refuse(num_fused_shared_experts=num_fused_shared_experts)
    scale = routed_scaling_factor if apply_routed_scaling_factor_on_output else 1.0
    return list(
        neve.moe_route(
            input_tensor, topk, score="sigmoid", bias=bias, groups=num_expert_group, top_groups=topk_group, scale=scale
        )
    )


def moe_sum(input_tensor: Tensor, output_tensor: Tensor) -> None:
    torch.sum(input_tensor, 1, out=output_tensor)


def moe_sum_reduce(input_tensor: Tensor, output_tensor: Tensor, routed_scaling_factor: float = 0) -> None:
    torch.mul(input_tensor.sum(1, dtype=torch.float32), routed_scaling_factor, out=output_tensor)
