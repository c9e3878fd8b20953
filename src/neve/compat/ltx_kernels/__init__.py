"""ltx-kernels' interface, as of LTX-2's 1.2."""

from neve.compat.ltx_kernels import blockwise, nvfp4
from neve.compat.ltx_kernels.all_to_all import All2All
