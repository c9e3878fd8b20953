import torch


def capture(function):
    """A CUDA graph of the call, and the results that each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results
