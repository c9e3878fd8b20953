"""flash-linear-attention's interface, as of 0.6.2."""

from neve.compat.fla import modules, ops
from neve.compat.inference import finish_package

__version__ = "0.6.2+neve"

finish_package(__name__)
