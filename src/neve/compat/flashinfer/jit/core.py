"""`flashinfer.jit.core`. neve builds its own kernels, and none of FlashInfer's."""

import logging

logger = logging.getLogger("flashinfer.jit")


class MissingJITCacheError(RuntimeError):
    """Callers catch it. neve raises its own `BuildError`."""
