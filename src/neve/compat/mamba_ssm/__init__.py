"""The Mamba-2 kernels of mamba-ssm's interface, as of 2.3."""

from neve.compat.inference import finish_package
from neve.compat.mamba_ssm import ops

__version__ = "2.3.0+neve"

finish_package(__name__)
