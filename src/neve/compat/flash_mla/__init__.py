"""FlashMLA's interface for latent attention, dense and sparse.

It does not take the name `flash_mla`, as SGLang needs functions of that package which neve lacks.
"""

from neve.compat.flash_mla.flash_mla_interface import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)
from neve.compat.inference import finish_package

finish_package(__name__)
