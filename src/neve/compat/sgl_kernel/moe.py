"""`sgl_kernel.moe`"""

import torch
from torch import Tensor

import neve
from neve.compat.refusals import refuse
from neve.compat.sgl_kernel import march_2025
from neve.ops.extras.moe_align import moe_align_


@march_2025.either_moe_align
def moe_align_block_size(
    topk_ids: Tensor, num_experts: int, block_size: int, sorted_token_ids: Tensor, experts_ids: Tensor,
    num_tokens_post_pad: Tensor, cumsum_buffer: Tensor | None = None, pad_sorted_token_ids: bool = False,
    ignore_invalid_expert: bool = False, *, lowest_id: int = -1,
) -> None:  # fmt: skip
    """`num_experts` counts the ids from `lowest_id`, so -1 is among them."""
    if ignore_invalid_expert:
        num_experts, lowest_id = num_experts + lowest_id, 0
    total = num_tokens_post_pad.view(-1)
    moe_align_(
        topk_ids, sorted_token_ids, experts_ids, total, groups=num_experts, align=block_size, lowest_id=lowest_id
    )


@march_2025.either_topk_softmax
def topk_softmax(
    topk_weights: Tensor, topk_ids: Tensor, gating_output: Tensor, renormalize: bool = False,
    moe_softcapping: float = 0.0, correction_bias: Tensor | None = None,
) -> None:  # fmt: skip
    refuse(correction_bias=correction_bias)
    if moe_softcapping:
        gating_output = moe_softcapping * torch.tanh(gating_output.float() / moe_softcapping)
    neve.moe_route(gating_output, topk_ids.shape[-1], renormalize=renormalize, out=(topk_weights, topk_ids))


def topk_sigmoid(
    topk_weights: Tensor, topk_ids: Tensor, gating_output: Tensor, renormalize: bool = False,
    correction_bias: Tensor | None = None,
) -> None:  # fmt: skip
    neve.moe_route(
        gating_output, topk_ids.shape[-1], score="sigmoid", renormalize=renormalize, bias=correction_bias,
        out=(topk_weights, topk_ids),
    )  # fmt: skip


def moe_fused_gate(
    input_tensor: Tensor, bias: Tensor, num_expert_group: int, topk_group: int, topk: int,
    num_fused_shared_experts: int = 0, routed_scaling_factor: float = 0,
    apply_routed_scaling_factor_on_output: bool = False,
) -> list[Tensor]:  # fmt: skip
    """`topk` counts the shared experts, which come last, with the ids after the routed ones."""
    scale = routed_scaling_factor if apply_routed_scaling_factor_on_output else 1.0
    weights, ids = neve.moe_route(
        input_tensor, topk - num_fused_shared_experts, score="sigmoid", bias=bias, groups=num_expert_group,
        top_groups=topk_group, scale=scale,
    )  # fmt: skip
    if not num_fused_shared_experts:
        return [weights, ids]
    if not routed_scaling_factor:
        raise ValueError("a fused shared expert's weight is divided by routed_scaling_factor, which must not be 0")
    tokens, routed = input_tensor.shape
    shared = torch.arange(routed, routed + num_fused_shared_experts, dtype=ids.dtype, device=ids.device)
    weights = torch.nn.functional.pad(weights, (0, num_fused_shared_experts), value=scale / routed_scaling_factor)
    return [weights, torch.cat([ids, shared.expand(tokens, -1)], 1)]


def moe_sum(input_tensor: Tensor, output_tensor: Tensor) -> None:
    torch.sum(input_tensor, 1, out=output_tensor)


def moe_sum_reduce(input_tensor: Tensor, output_tensor: Tensor, routed_scaling_factor: float = 0) -> None:
    torch.mul(input_tensor.sum(1, dtype=torch.float32), routed_scaling_factor, out=output_tensor)
