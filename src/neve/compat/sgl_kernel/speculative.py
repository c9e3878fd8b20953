"""`sgl_kernel.speculative`. "retrive" is its spelling."""

from torch import Tensor

from neve.compat.refusals import refuse
from neve.compat.sgl_kernel import march_2025
from neve.ops.extras.eagle_links import Tree
from neve.ops.extras.eagle_tree import build_tree_
from neve.ops.extras.eagle_verify import sample_target_only_, verify_greedy_
from neve.ops.extras.packbits import packbits


def build_tree_kernel_efficient(
    parent_list: Tensor, selected_index: Tensor, verified_seq_len: Tensor, tree_mask: Tensor, positions: Tensor,
    retrive_index: Tensor, retrive_next_token: Tensor, retrive_next_sibling: Tensor, topk: int, depth: int,
    draft_token_num: int, tree_mask_mode: int = 0,
) -> None:  # fmt: skip
    """Mode 0 has the prefix's columns in its mask, and mode 1 only the nodes'."""
    refuse(tree_mask_mode=tree_mask_mode not in (0, 1))
    if retrive_index.shape[1:] != (draft_token_num,):
        raise ValueError(f"retrive_index must be [requests, {draft_token_num}], not {list(retrive_index.shape)}")
    tree = Tree(retrive_index, retrive_next_token, retrive_next_sibling)
    prefixes = verified_seq_len * 0 if tree_mask_mode else verified_seq_len
    build_tree_(parent_list, selected_index, prefixes, tree_mask.view(-1), positions.view(-1), tree, topk)
    if tree_mask_mode:
        positions.view(retrive_index.shape).add_(verified_seq_len[:, None])


def verify_tree_greedy(
    predicts: Tensor, accept_index: Tensor, accept_token_num: Tensor, candidates: Tensor, retrive_index: Tensor,
    retrive_next_token: Tensor, retrive_next_sibling: Tensor, target_predict: Tensor,
) -> None:  # fmt: skip
    tree = Tree(retrive_index, retrive_next_token, retrive_next_sibling)
    verify_greedy_(candidates, tree, target_predict, predicts[: candidates.numel()], accept_index, accept_token_num)


@march_2025.either_tree_sampling
def tree_speculative_sampling_target_only(
    predicts: Tensor, accept_index: Tensor, accept_token_num: Tensor, candidates: Tensor, retrive_index: Tensor,
    retrive_next_token: Tensor, retrive_next_sibling: Tensor, uniform_samples: Tensor,
    uniform_samples_for_final_sampling: Tensor | None, target_probs: Tensor, draft_probs: Tensor,
    threshold_single: float = 1.0, threshold_acc: float = 1.0, deterministic: bool = True,
) -> None:  # fmt: skip
    sample_target_only_(
        candidates, Tree(retrive_index, retrive_next_token, retrive_next_sibling), target_probs, uniform_samples,
        predicts[: candidates.numel()], accept_index, draft_probs, accept_token_num,
        last_coins=uniform_samples_for_final_sampling, single_threshold=threshold_single, sum_threshold=threshold_acc,
    )  # fmt: skip


def segment_packbits(
    x: Tensor, input_indptr: Tensor, output_indptr: Tensor, y: Tensor, batch_size: int | None = None
) -> None:
    end = None if batch_size is None else batch_size + 1
    packbits(x, bitorder="little", offsets=input_indptr[:end], out_offsets=output_indptr[:end], out=y)
