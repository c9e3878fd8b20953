"""Gives an adapter, and its submodules, the names of the library that it stands in for."""

import functools
import importlib
import pkgutil
import sys
from typing import NoReturn

from neve.compat.refusals import lacks


def stand_in(name: str) -> None:
    """The module `name` calls this while it is imported, and is replaced."""
    adapter = importlib.import_module(f"neve.compat.{name}")
    below = pkgutil.walk_packages(getattr(adapter, "__path__", []), f"{adapter.__name__}.")
    for module in (adapter, *(importlib.import_module(found.name) for found in below)):
        alias = module.__name__.removeprefix("neve.compat.")
        vars(module)["__getattr__"] = functools.partial(_no_attribute, alias)
        sys.modules[alias] = module
    sys.meta_path.append(_NoSubmodule(name))


def _no_attribute(module: str, name: str) -> NoReturn:
    raise AttributeError(lacks(f"{module}.{name}"))


class _NoSubmodule:
    """The last finder to be asked."""

    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Engines probe with `importlib.util.find_spec`, which must answer None.
        if name.startswith(self._prefix) and sys._getframe(2).f_globals["__name__"] != "importlib.util":
            raise ModuleNotFoundError(lacks(name), name=name)
