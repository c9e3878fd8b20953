"""vLLM's compiled kernels, which include its builds of FlashAttention-3, FlashMLA, Marlin and Machete.

They are loaded by path, as importing vLLM's own wrappers would load all of them and much else.
"""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import torch

# Each namespace of torch operators, and the library that registers it.
_LIBRARIES = {
    "_C": "_C_stable_libtorch",
    "_moe_C": "_moe_C_stable_libtorch",
    "_vllm_fa3_C": "vllm_flash_attn/_vllm_fa3_C",
    "_flashmla_C": "_flashmla_C",
    "_flashmla_extension_C": "_flashmla_extension_C",
}


def folder() -> Path:
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.origin
    return Path(spec.origin).parent


@functools.cache
def operators(namespace: str) -> Any:
    torch.ops.load_library(folder() / f"{_LIBRARIES[namespace]}.abi3.so")
    return getattr(torch.ops, namespace)
