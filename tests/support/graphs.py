import contextlib

import torch
from torch.utils import _pytree as pytree

from tests.support.memory import as_bytes


def capture(function):
    """A CUDA graph of the call, and the results that each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


def assert_same_bits_side_by_side(calls, expected, replays):
    """Each call 30 times on a stream of its own. In a graph, as calls from Python would hardly overlap."""

    def on_streams():
        main, streams, results = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in calls], []
        for stream, call in zip(streams, calls, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                results.append([call() for _ in range(30)])
        for stream in streams:
            main.wait_stream(stream)
        return _joined(results)

    wanted = _joined([[result] * 30 for result in expected])
    graph, actual = capture(on_streams)
    wrong = 0
    for _ in range(replays):
        graph.replay()
        wrong += (actual != wanted).any()
    assert wrong == 0, f"{wrong} of {replays} replays differ"


def _joined(results):
    return torch.cat([as_bytes(tensor) for tensor in pytree.tree_leaves(results)])


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
