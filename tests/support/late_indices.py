"""Attention whose indices are written by a kernel that it overlaps."""

import torch

import neve
from tests.support.batches import attend
from tests.support.graphs import capture
from tests.support.memory import assert_same_bits


def assert_indices_are_read_late(arguments, changed, operator=neve.paged_attention):
    """The argument that is `changed` holds other values until just before each call."""
    expected = attend(arguments, operator)
    right = arguments[changed]
    # Small integers pass through a bfloat16 cache unchanged.
    as_rows = [
        torch.nn.functional.pad(x, (0, 512 - len(x))).view(torch.bfloat16)[None, None] for x in (right // 2, right)
    ]
    caches = torch.zeros(2, 1, 1, 1, 1024, dtype=torch.bfloat16, device="cuda")
    arguments[changed] = caches[0].view(torch.int32).flatten()[: len(right)]
    slot = torch.zeros(1, dtype=torch.int32, device="cuda")

    def chain():
        results = []
        for rows in as_rows * 10:
            neve.append_kv_(*caches, rows, rows, slot)
            results.append(operator(**arguments, causal=True, return_lse=True))
        return results[1::2]

    graph, results = capture(chain)
    for _ in range(5):
        graph.replay()
        for result in results:
            assert_same_bits(result, expected)
