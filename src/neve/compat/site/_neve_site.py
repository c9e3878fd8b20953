"""`neve run` hands this folder to whatever Python the program has, which may not be the one that has neve."""

import importlib.util
import sys

if not importlib.util.find_spec("neve"):
    raise ImportError(
        f"this program runs under `neve run`, but its Python, {sys.executable}, has no neve: install it there"
    )

from neve.compat.aliases import stand_in

__all__ = ["stand_in"]
