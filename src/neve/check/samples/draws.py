"""Random tensors that several families' samples use."""

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()


def integers(low: int, high: int, *shape: int) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.int32)


def offsets(requests: int, total: int) -> Tensor:
    return torch.randint(total + 1, (requests + 1,), dtype=torch.int32).sort().values


def rows(tokens: int) -> Tensors:
    return {"x": randn(tokens, 640)}


def appended_kv(tokens: int) -> Tensors:
    return {
        "k_cache": randn(41, 16, 2, 128),
        "v_cache": randn(41, 16, 2, 64),
        "k": randn(tokens, 2, 128),
        "v": randn(tokens, 2, 64),
        "slots": torch.randperm(41 * 16, dtype=torch.int32)[:tokens].clone(),
        "v_scale": torch.rand(2) + 0.5,
    }


def rotated_heads(tokens: int) -> Tensors:
    return {
        "q": randn(tokens, 9, 128),
        "k": randn(tokens, 3, 128),
        "cos": torch.rand(50, 32),
        "sin": torch.rand(50, 32),
        "positions": torch.randint(50, (tokens,), dtype=torch.int32),
    }
