"""Builds EAGLE's tree of drafted tokens in SGLang's buffers."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.extras.eagle_links import Tree, check_links
from neve.ops.extras.kernels import EAGLE_TREE
from neve.ops.speculative.build_draft_tree import ancestry
from neve.runtime.arrays import Array
from neve.runtime.checks import INDICES, INT32_MAX, Outputs, check_axes, check_dtype, check_served_count, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows, Updated
from neve.runtime.steps import Steps

_MOST_NODES = 1024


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
    _OPERATOR(EagleTree(parent_list, selected, seq_lens, mask, positions, *tree, top_k))


class EagleTree(NamedTuple, Generic[A]):
    parent_list: Rows[A]
    selected: Rows[A]
    seq_lens: Rows[A]
    mask: Updated[A]
    positions: Updated[A]
    flat_ids: Updated[A]
    first_child: Updated[A]
    next_sibling: Updated[A]
    top_k: int


def _check(call: EagleTree[Array], on_gpu: bool) -> Outputs:
    requests, nodes = check_links(call.flat_ids, call.first_child, call.next_sibling, on_gpu)
    for array in (call.parent_list, call.selected, call.seq_lens, call.positions):
        check_dtype(array, INDICES)
    check_axes(call.parent_list, "requests", "groups")
    check_shape(call.parent_list, [requests, call.parent_list.shape[1]], "the requests of flat_ids")
    check_shape(call.selected, [requests, nodes - 1], "the nodes of flat_ids, without the root")
    check_shape(call.seq_lens, [requests], "the requests of flat_ids")
    check_shape(call.positions, [requests * nodes], "one for each node")
    check_dtype(call.mask, ["bool"])
    check_axes(call.mask, "bits")
    if not 0 < call.top_k <= INT32_MAX:
        raise ValueError(f"top_k must be at least 1, and fit int32, not {call.top_k}")
    if on_gpu:
        check_served_count("the number of nodes", nodes, _MOST_NODES)
    return {}


def _reference(call: EagleTree[Tensor]) -> None:
    parent_list, selected, seq_lens, mask, positions, flat_ids, first_child, next_sibling, top_k = call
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


def _steps(call: EagleTree[Array], steps: Steps) -> None:
    steps.launch(EAGLE_TREE, {}, **call._asdict())


_OPERATOR = Operator("eagle_tree", EagleTree, check=_check, reference=_reference, steps=_steps)
