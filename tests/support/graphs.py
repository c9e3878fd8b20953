import contextlib
import gc

import torch
from torch.utils import _pytree as pytree

from tests.support.memory import as_bytes, assert_same_bits


def capture(function):
    """A CUDA graph of the call, and the results that each replay overwrites."""
    # torch cannot create its cuBLAS handle during a capture, and this may be the process's first product.
    torch.cuda.current_blas_handle()
    graph = torch.cuda.CUDAGraph()
    # What earlier tests left would spoil the capture: the calls of JAX's own threads, or a graph that is collected.
    with without_the_collector(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = function()
    return graph, results


@contextlib.contextmanager
def without_the_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_can_be_dropped_during_a_capture(owners):
    """Empties the list in the midst of a capture, as the collector might."""
    x = torch.zeros(1, device="cuda")
    graph, _ = capture(lambda: (x.add_(1), owners.clear(), x.add_(2)))
    graph.replay()
    assert x.item() == 3


def on_streams(streams, calls, times):
    """The results of each call, made that many times on its stream. The current stream waits for them all."""
    main, results = torch.cuda.current_stream(), []
    for stream, call in zip(streams, calls, strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            results += [call() for _ in range(times)]
    for stream in streams:
        main.wait_stream(stream)
    return results


def assert_same_bits_side_by_side(calls, expected, replays):
    """Each call 30 times on a stream of its own. In a graph, as calls from Python would hardly overlap."""

    def run():
        results = pytree.tree_leaves(on_streams([torch.cuda.Stream() for _ in calls], calls, 30))
        return results, _joined(results)

    expected = pytree.tree_leaves([[result] * 30 for result in expected])
    wanted = _joined(expected)
    graph, (results, actual) = capture(run)
    wrong = 0
    for _ in range(replays):
        graph.replay()
        wrong += (actual != wanted).any()
    assert wrong == 0, f"{wrong} of {replays} replays differ"
    assert_same_bits(results, expected)  # Their shapes and dtypes too.


def _joined(tensors):
    return torch.cat([as_bytes(tensor) for tensor in tensors])


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_same_bits_back_to_back(chain, replays):
    """`chain(between)` calls `between` where kernels may overlap. A graph of it must match a run that waits there."""
    expected = chain(torch.cuda.synchronize)
    graph, result = capture(lambda: chain(lambda: None))
    for _ in range(replays):
        graph.replay()
        assert_same_bits(result, expected)
