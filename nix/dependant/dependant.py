"""Imports what an engine would, and says what it got."""

import importlib
from importlib import metadata


def main() -> None:
    for name in ("deep_gemm", "flashinfer", "sgl_kernel"):
        print(importlib.import_module(name).__name__)
    print(importlib.import_module("flash_attn").__name__, metadata.version("flash-attn"))
