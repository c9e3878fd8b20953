"""What the contract suite asks about a sample."""

import inspect

import torch


def is_index(tensor):
    return tensor.dtype in (torch.int32, torch.int64)


def takes_out(sample):
    """Whether its first result can be written to a tensor that the caller gives."""
    parameters = inspect.signature(sample.function).parameters
    return "out" in parameters and str(parameters["out"].annotation).startswith("torch.Tensor") and not sample.quantizes
