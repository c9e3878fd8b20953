"""GPUs to plan for, which need not be here, and the tier of the one that is."""

import pytest
import torch

from neve.build.arch import parse_target
from neve.runtime.gpu import gpu_for
from neve.runtime.tensors import find_gpu

H100 = gpu_for(parse_target("sm_90a"), 132)
A100 = gpu_for(parse_target("sm_80"), 108)
B200 = gpu_for(parse_target("sm_100"), 148)
T4 = gpu_for(parse_target("sm_75"), 40)


def tier_of(device):
    """Its name, or None for the CPU. A sanitizer's tests name their GPU "cpu:0"."""
    return None if str(device) == "cpu" else find_gpu(torch.device("cuda", 0)).tier.name


def needs_bfloat16(device):
    """For a test in which the refusal would not come out as an exception."""
    if tier_of(device) == "turing":
        pytest.skip("Turing refuses the call")
