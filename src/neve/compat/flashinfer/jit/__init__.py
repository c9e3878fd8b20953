"""`flashinfer.jit`"""

from neve.compat.flashinfer.jit.core import JitSpec, MissingJITCacheError, build_jit_specs

__all__ = ["JitSpec", "MissingJITCacheError", "build_jit_specs"]
