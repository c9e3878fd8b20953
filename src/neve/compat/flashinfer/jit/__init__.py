"""`flashinfer.jit`"""

from neve.compat.flashinfer.jit.core import MissingJITCacheError
