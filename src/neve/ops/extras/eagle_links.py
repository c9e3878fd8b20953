"""EAGLE's trees as SGLang holds them."""

from typing import NamedTuple

from torch import Tensor

from neve.runtime.arrays import Array
from neve.runtime.checks import INDICES, check_axes, check_dtype, check_served_count, check_shape


class Tree(NamedTuple):
    """Each is `[requests, nodes]`, and -1 is no node."""

    flat_ids: Tensor
    first_child: Tensor
    next_sibling: Tensor


def check_links(flat_ids: Array, first_child: Array, next_sibling: Array, on_gpu: bool) -> tuple[int, int]:
    """Returns the requests and the nodes."""
    check_axes(flat_ids, "requests", "nodes")
    requests, nodes = flat_ids.shape
    for links in (flat_ids, first_child, next_sibling):
        check_dtype(links, INDICES)
        check_shape(links, [requests, max(nodes, 1)], "a root, and the nodes of flat_ids")
    if on_gpu:
        check_served_count("the number of nodes of all requests", requests * nodes)
    return requests, nodes
