"""EAGLE's trees in SGLang's buffers, which only the peers' interfaces need.

A tree is three `[requests, nodes]` tensors: each node's flat id, its first child and its next sibling, -1 being none.
"""

from typing import Any

import torch
from torch import Tensor

from neve.ops.sampling.reference import invert
from neve.ops.speculative.build_draft_tree import ancestry
from neve.ops.speculative.kernels import EAGLE_TREE, EAGLE_VERIFY
from neve.ops.speculative.rules import EAGLE_LINKS, plan_eagle_tree, plan_eagle_verify
from neve.runtime.launch import only_variant
from neve.runtime.operator import Operator
from neve.runtime.rules import INT32_MAX

Tree = tuple[Tensor, Tensor, Tensor]


def build_tree_(
    parent_list: Tensor, selected: Tensor, seq_lens: Tensor, mask: Tensor, positions: Tensor, tree: Tree, top_k: int
) -> None:
    """Writes `positions` `[requests * nodes]`, the tree, and the nodes' columns of `mask`.

    Args:
        selected: `[requests, nodes - 1]`, each node's place among the draft model's candidates. These come in groups
            of `top_k`: the root's, and then those of the candidates that `parent_list[:, 1:]` names.
        seq_lens: without the nodes.
        mask: flat, with `[nodes, seq_len + nodes]` for each request.
    """
    _TREE.run([parent_list, selected, seq_lens, mask, positions, *tree], (top_k,))


def verify_greedy_(
    candidates: Tensor, tree: Tree, target_tokens: Tensor, predicts: Tensor, path: Tensor, num_accepted: Tensor
) -> None:
    """Steps to the first child that is the target's token, until there is none.

    For each node on the way, `predicts` gets the token after it, at its flat id, and `path` gets that id.
    """
    _VERIFY.run([candidates, *tree, target_tokens, None, None, None, predicts, path, None, num_accepted], (1.0, 1.0))


def sample_target_only_(
    candidates: Tensor, tree: Tree, target_probs: Tensor, coins: Tensor, predicts: Tensor, path: Tensor,
    rejected_probs: Tensor, num_accepted: Tensor, *, last_coins: Tensor | None = None, single_threshold: float = 1.0,
    sum_threshold: float = 1.0,
) -> None:  # fmt: skip
    """Like `verify_greedy_`, but a node's children share its coin's range by their target probabilities.

    A rejected child's probability goes to `rejected_probs`, which starts as zeros, and the last token is drawn from
    the rest. Without `last_coins` that draw uses what the rejections left of the node's coin, so it is not biased.
    """
    given = [candidates, *tree, None, target_probs, coins, last_coins, predicts, path, rejected_probs, num_accepted]
    _VERIFY.run(given, (single_threshold, sum_threshold))


def _tree_reference(parent_list: Tensor, selected: Tensor, seq_lens: Tensor, mask: Tensor, *rest: Any) -> None:
    positions, flat_ids, first_child, next_sibling, top_k = rest
    nodes, first_bit = flat_ids.shape[1], 0
    flat_ids.copy_(torch.arange(flat_ids.numel()).view(flat_ids.shape))
    for request, length in enumerate(seq_lens.clamp(0, INT32_MAX).tolist()):
        places, heads, parents = selected[request].tolist(), parent_list[request].tolist(), [-1]
        for earlier, place in enumerate(places):
            group = place // top_k
            named = 0 < group < len(heads) and heads[group] in places[:earlier]
            parents.append(places.index(heads[group]) + 1 if named else 0 if group == 0 else -1)
        sees = ancestry(torch.tensor([parents]))[0]
        positions[request * nodes : (request + 1) * nodes] = length + sees.sum(-1) - 1
        for node, parent in enumerate(parents):
            columns = mask[first_bit + length : first_bit + length + nodes]
            columns.copy_(sees[node, : len(columns)])
            first_bit += length + nodes
            first_child[request, node] = parents.index(node) if node in parents else -1
            has_sibling = parent >= 0 and parent in parents[node + 1 :]
            next_sibling[request, node] = parents.index(parent, node + 1) if has_sibling else -1


def _verify_reference(
    candidates: Tensor, flat_ids: Tensor, first_child: Tensor, next_sibling: Tensor, target_tokens: Any,
    target_probs: Any, coins: Any, last_coins: Any, predicts: Tensor, path: Tensor, rejected_probs: Any,
    num_accepted: Tensor, single_threshold: float, sum_threshold: float,
) -> None:  # fmt: skip
    nodes = candidates.shape[1]
    for request, tokens in enumerate(candidates.tolist()):
        emitted: list[Any] = []
        visited, child, used = [0], int(first_child[request, 0]), 0.0
        for _ in range(nodes - 1):
            if not 0 <= child < nodes or len(visited) == path.shape[1]:
                break
            at, token = (request, visited[-1]), tokens[child]
            accepts = target_probs is None and token == target_tokens[at]
            if target_probs is not None and 0 <= token < target_probs.shape[-1]:
                probability = float(target_probs[at][token])
                used += probability / sum_threshold
                accepts = probability > 0 and (coins[at] <= used or probability >= single_threshold)
                if not accepts:
                    rejected_probs[at][token] = probability
            if accepts:
                visited, emitted, used = [*visited, child], [*emitted, token], 0.0
            child = int((first_child if accepts else next_sibling)[request, child])
        at = request, visited[-1]
        if target_probs is None:
            emitted.append(target_tokens[at])
        else:
            coin = (coins[at] - used) / (1 - used) if last_coins is None else last_coins[request]
            left = (target_probs[at] - rejected_probs[at]).nan_to_num(0).clamp(0, 1).double()
            emitted.append(invert(left, coin.nan_to_num(0).double().clamp(0, 1 - 2**-50))[0] * left.any())
        num_accepted[request], path[request, : len(visited)] = len(visited) - 1, flat_ids[request, visited]
        for flat_id, token in zip(flat_ids[request, visited].tolist(), emitted, strict=True):
            if 0 <= flat_id < len(predicts):
                predicts[flat_id] = token


_TREE_INPUTS, _TREE_OUTPUTS = ("parent_list", "selected", "seq_lens"), ("positions", *EAGLE_LINKS)
_TREE = Operator(
    "eagle_tree",
    inputs=_TREE_INPUTS,
    updated=("mask",),
    outputs=_TREE_OUTPUTS,
    required=(*_TREE_INPUTS, "mask", *_TREE_OUTPUTS),
    constants="int top_k",
    plan=plan_eagle_tree,
    reference=_tree_reference,
    find=only_variant(EAGLE_TREE),
)
_VERIFY = Operator(
    "eagle_verify",
    inputs=("candidates", *EAGLE_LINKS, "target_tokens", "target_probs", "coins", "last_coins"),
    updated=("predicts", "path", "rejected_probs"),
    outputs=("num_accepted",),
    required=("candidates", *EAGLE_LINKS, "predicts", "path", "num_accepted"),
    constants="float single_threshold, float sum_threshold",
    plan=plan_eagle_verify,
    reference=_verify_reference,
    find=only_variant(EAGLE_VERIFY),
)
