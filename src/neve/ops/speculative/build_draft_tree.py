"""What attention needs to know of a tree of drafted tokens."""

import torch
from torch import Tensor

from neve.ops.speculative.kernels import BUILD_DRAFT_TREE
from neve.ops.speculative.rules import plan_tree
from neve.runtime.launch import only_variant
from neve.runtime.operator import Operator
from neve.runtime.rules import INT32_MAX


def build_draft_tree(parents: Tensor, kv_lens: Tensor) -> tuple[Tensor, Tensor]:
    """Each node's position `[requests * nodes]`, and `paged_attention`'s `tree_mask` `[requests * nodes, nodes]`.

    Args:
        parents: `[requests, nodes]`, or `[nodes]` for all. A node whose parent is not an earlier node has none.
        kv_lens: `[requests]`, counting the nodes.
    """
    *_, positions, tree_mask = _OPERATOR.run([parents, kv_lens, None, None])
    return positions, tree_mask


def ancestry(parents: Tensor) -> Tensor:
    """`[requests, nodes, nodes]`, True for each node itself and for its ancestors."""
    requests, nodes = parents.shape
    sees = torch.eye(nodes, dtype=torch.bool).repeat(requests, 1, 1)
    for node, parent in enumerate(parents.unbind(1)):
        sees[:, node] |= sees[torch.arange(requests), parent.where((parent >= 0) & (parent < node), node)]
    return sees


def _reference(parents: Tensor, kv_lens: Tensor, positions: Tensor, tree_mask: Tensor) -> None:
    nodes = parents.shape[-1]
    sees = ancestry(parents.expand(len(kv_lens), nodes))
    tree_mask.copy_(sees.flatten(0, 1))
    positions.copy_((kv_lens.clamp(nodes, INT32_MAX)[:, None] - nodes + sees.sum(-1) - 1).flatten())


_OPERATOR = Operator(
    "build_draft_tree",
    inputs=("parents", "kv_lens"),
    outputs=("positions", "tree_mask"),
    required=("parents", "kv_lens"),
    strided=("parents", "kv_lens"),
    plan=plan_tree,
    reference=_reference,
    find=only_variant(BUILD_DRAFT_TREE),
)
