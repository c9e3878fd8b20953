"""GPU kernels for LLM and diffusion inference. Names resolve on first use, so importing neve does nothing."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from neve import build as build
    from neve.build.errors import UnsupportedError as UnsupportedError
    from neve.build.version import __version__ as __version__
    from neve.ops.attention.append_kv import append_kv_ as append_kv_
    from neve.ops.attention.merge_attention import merge_attention as merge_attention
    from neve.ops.attention.paged_attention import paged_attention as paged_attention

_HOMES = {
    "__version__": "neve.build.version",
    "UnsupportedError": "neve.build.errors",
    "append_kv_": "neve.ops.attention.append_kv",
    "merge_attention": "neve.ops.attention.merge_attention",
    "paged_attention": "neve.ops.attention.paged_attention",
}
_SUBMODULES = ("build",)

__all__ = ["UnsupportedError", "append_kv_", "merge_attention", "paged_attention"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"neve.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'neve' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_SUBMODULES})
