"""`flashinfer.jit.core`. neve builds its own kernels, and none of FlashInfer's."""

from neve.compat.refusals import lacking

JitSpec = lacking("flashinfer.jit.JitSpec")
build_jit_specs = lacking("flashinfer.jit.build_jit_specs")


class MissingJITCacheError(RuntimeError):
    """Callers catch it. neve raises its own `BuildError`."""
