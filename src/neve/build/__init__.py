"""Compiles CUDA sources into modules that tvm-ffi loads. Works without torch."""

from neve.build.kernel import Kernel
from neve.build.recipe import include_dir
from neve.errors import BuildError

__all__ = ["BuildError", "Kernel", "include_dir"]
