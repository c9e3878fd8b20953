"""What attention needs to know of a tree of drafted tokens."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.speculative.kernels import BUILD_DRAFT_TREE
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import INDICES, INT32_MAX, Outputs, check_axes, check_dtype, check_served_count, check_shape
from neve.runtime.operator import Operator
from neve.runtime.ranges import PADDING, Range
from neve.runtime.records import A, Output, Strided
from neve.runtime.steps import Steps


def build_draft_tree(parents: Tensor, kv_lens: Tensor) -> tuple[Tensor, Tensor]:
    """Finds what RoPE and `paged_attention` need to verify a tree of drafted tokens in one step.

    Args:
        parents: `[requests, nodes]`, or `[nodes]` for all. A node whose parent is not an earlier node has none.
        kv_lens: `[requests]`, counting the nodes.

    Returns:
        Each node's position `[requests * nodes]`, and the `tree_mask` `[requests * nodes, nodes]`.

    Raises:
        ValueError, TypeError: if the two do not fit each other, or are not integers.
    """
    positions, tree_mask = _OPERATOR(DraftTree(parents, kv_lens))
    return positions, tree_mask


class DraftTree(NamedTuple, Generic[A]):
    parents: Strided[A]
    kv_lens: Strided[A]
    positions: Output[A] = None
    mask: Output[A] = None


def check_parents(parents: Array, requests: int, nodes: int) -> None:
    check_dtype(parents, INDICES)
    check_shape(parents, [nodes] if parents.ndim == 1 else [requests, nodes], "a parent for each node")


def parent_range(parents: Tensor | None) -> Iterator[Range]:
    if parents is not None:  # The root's is not read.
        yield Range(
            "parents", parents, PADDING, (torch.arange(parents.shape[-1], device=parents.device) - 1).clamp(min=0)
        )


def _check(call: DraftTree[Array], on_gpu: bool) -> Outputs:
    check_dtype(call.kv_lens, INDICES)
    check_axes(call.kv_lens, "requests")
    if call.parents.ndim != 1:
        check_axes(call.parents, "requests", "nodes")
    requests, nodes = call.kv_lens.shape[0], call.parents.shape[-1]
    check_parents(call.parents, requests, nodes)
    if on_gpu:
        check_served_count("the number of nodes of all requests", requests * nodes, 2**30)
    return {"positions": Allocation([requests * nodes], "int64"), "mask": Allocation([requests * nodes, nodes], "bool")}


def ancestry(parents: Tensor) -> Tensor:
    """`[requests, nodes, nodes]`, True for each node itself and for its ancestors."""
    requests, nodes = parents.shape
    sees = torch.eye(nodes, dtype=torch.bool).repeat(requests, 1, 1)
    for node, parent in enumerate(parents.unbind(1)):
        sees[:, node] |= sees[torch.arange(requests), parent.where((parent >= 0) & (parent < node), node)]
    return sees


def _reference(call: DraftTree[Tensor]) -> None:
    nodes = call.parents.shape[-1]
    sees = ancestry(call.parents.expand(len(call.kv_lens), nodes))
    call.mask.copy_(sees.flatten(0, 1))
    call.positions.copy_((call.kv_lens.clamp(nodes, INT32_MAX)[:, None] - nodes + sees.sum(-1) - 1).flatten())


def _steps(call: DraftTree[Array], steps: Steps) -> None:
    steps.launch(BUILD_DRAFT_TREE, {}, **call._asdict())


def _ranges(call: DraftTree[Tensor]) -> Iterator[Range]:
    yield from parent_range(call.parents)
    yield Range("kv_lens", call.kv_lens, call.parents.shape[-1], INT32_MAX)


_OPERATOR = Operator("build_draft_tree", DraftTree, check=_check, reference=_reference, steps=_steps, ranges=_ranges)
