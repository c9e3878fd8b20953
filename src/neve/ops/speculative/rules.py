"""Argument rules for speculative decoding. Needs no framework."""

from collections.abc import Sequence
from typing import Any

from neve.ops.sampling.rules import check_logits, index_output, plan_filters, position_constant
from neve.runtime.rules import (
    INDICES,
    SMALLEST_NORMAL,
    Allocation,
    Array,
    Arrays,
    Plan,
    as_count,
    as_float,
    check_axes,
    check_dtype,
    check_served_count,
    check_shape,
)

EAGLE_LINKS = ("flat_ids", "first_child", "next_sibling")
_MOST_EAGLE_NODES = 1024


def plan_tree(arrays: Arrays, kernel: bool) -> Plan:
    parents, kv_lens = arrays["parents"], arrays["kv_lens"]
    check_dtype(kv_lens, INDICES)
    check_axes(kv_lens, "requests")
    if len(parents.shape) != 1:
        check_axes(parents, "requests", "nodes")
    requests, nodes = kv_lens.shape[0], parents.shape[-1]
    _check_parents(parents, requests, nodes)
    if kernel:
        check_served_count("the number of nodes of all requests", requests * nodes, 2**30)
    return Plan((Allocation([requests * nodes], "int64"), Allocation([requests * nodes, nodes], "bool")), ())


def plan_verify(arrays: Arrays, kernel: bool, probs: bool, position: Any, *filters: Any) -> Plan:
    check_logits(arrays["logits"], kernel, probs, "requests", "nodes")
    requests, nodes, vocabulary = arrays["logits"].shape
    if nodes == 0:
        raise ValueError("logits must have at least one node, the root")
    check_dtype(arrays["draft_tokens"], INDICES)
    _check_nodes(arrays["draft_tokens"], requests, nodes, (), "the root")
    if "parents" in arrays:
        _check_parents(arrays["parents"], requests, nodes)
    if "draft_probs" in arrays:
        check_dtype(arrays["draft_probs"], ["float32"])
        _check_nodes(arrays["draft_probs"], requests, nodes, (vocabulary,), "the last node")
    if "coins" in arrays:
        if "draft_probs" not in arrays:
            raise ValueError("coins are used only with draft_probs, which is None")
        check_dtype(arrays["coins"], ["float32"])
        check_shape(arrays["coins"], [requests, nodes - 1], "one for each node but the root")
    path, constants = Allocation([requests, nodes], "int64"), plan_filters(arrays, kernel, requests, *filters)
    return Plan((path, Allocation([requests], "int64"), path), (*constants, position_constant(arrays, position), probs))


def plan_eagle_tree(arrays: Arrays, kernel: bool, top_k: int) -> Plan:
    requests, nodes = _check_links(arrays, kernel)
    for name in ("parent_list", "selected", "seq_lens"):
        check_dtype(arrays[name], INDICES)
    check_axes(arrays["parent_list"], "requests", "groups")
    check_shape(arrays["parent_list"], [requests, arrays["parent_list"].shape[1]], "the requests of flat_ids")
    check_shape(arrays["selected"], [requests, nodes - 1], "the nodes of flat_ids, without the root")
    check_shape(arrays["seq_lens"], [requests], "the requests of flat_ids")
    check_dtype(arrays["mask"], ["bool"])
    check_axes(arrays["mask"], "bits")
    if not 0 < as_count("top_k", top_k) < 2**31:
        raise ValueError(f"top_k must be at least 1, and fit int32, not {top_k}")
    if kernel:
        check_served_count("the number of nodes", nodes, _MOST_EAGLE_NODES)
    links = (index_output(arrays, name, [requests, nodes]) for name in EAGLE_LINKS)
    return Plan((index_output(arrays, "positions", [requests * nodes]), *links), (int(top_k),))


def plan_eagle_verify(arrays: Arrays, kernel: bool, single_threshold: float, sum_threshold: float) -> Plan:
    requests, nodes = _check_links(arrays, kernel)
    for name in ("predicts", "path"):
        check_dtype(arrays[name], INDICES)
    check_shape(arrays["predicts"], [requests * nodes], "one for each node")
    check_axes(arrays["path"], "requests", "longest path")
    check_shape(arrays["path"], [requests, max(arrays["path"].shape[1], 1)], "the requests of flat_ids")
    if "target_tokens" not in arrays:
        if not all(name in arrays for name in ("target_probs", "coins", "rejected_probs")):
            raise TypeError("either target_tokens, or all of target_probs, coins and rejected_probs, must be tensors")
        check_logits(arrays["target_probs"], kernel, True, "requests", "nodes")
    for name in ("candidates", "target_tokens", "coins", "target_probs", "rejected_probs", "last_coins"):
        if name in arrays:
            check_dtype(arrays[name], INDICES if name in ("candidates", "target_tokens") else ["float32"])
            row = arrays["target_probs"].shape[2:] if name.endswith("probs") else ()
            check_shape(arrays[name], [requests] if name == "last_coins" else [requests, nodes, *row], "by flat_ids")
    single, total = as_float("single_threshold", single_threshold), as_float("sum_threshold", sum_threshold, low=0)
    return Plan([index_output(arrays, "num_accepted", [requests])], (single, max(total, SMALLEST_NORMAL)))


def _check_links(arrays: Arrays, kernel: bool) -> tuple[int, int]:
    check_axes(arrays["flat_ids"], "requests", "nodes")
    requests, nodes = arrays["flat_ids"].shape
    for name in EAGLE_LINKS:
        check_dtype(arrays[name], INDICES)
        check_shape(arrays[name], [requests, max(nodes, 1)], "a root, and the nodes of flat_ids")
    if kernel:
        check_served_count("the number of nodes of all requests", requests * nodes)
    return requests, nodes


def _check_parents(parents: Array, requests: int, nodes: int) -> None:
    check_dtype(parents, INDICES)
    check_shape(parents, [nodes] if len(parents.shape) == 1 else [requests, nodes], "a parent for each node")


def _check_nodes(array: Array, requests: int, nodes: int, row: Sequence[int], spare: str) -> None:
    if tuple(array.shape) != (requests, nodes, *row):
        check_shape(array, [requests, nodes - 1, *row], f"the nodes of logits; or {nodes} of them, with {spare}")
