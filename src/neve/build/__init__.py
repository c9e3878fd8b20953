"""Compiles CUDA sources into modules that tvm-ffi loads. Works without torch."""

from neve.build.errors import BuildError
from neve.build.jobs import job_limit
from neve.build.kernel import Kernel
from neve.build.recipe import include_dir

__all__ = ["BuildError", "Kernel", "include_dir", "job_limit"]
