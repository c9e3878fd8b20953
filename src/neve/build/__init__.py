"""Compiles CUDA sources into modules that tvm-ffi loads. Works without torch."""

from neve.build.errors import BuildError
from neve.build.kernel import Kernel
from neve.build.recipe import include_dir

__all__ = ["BuildError", "Kernel", "include_dir"]
