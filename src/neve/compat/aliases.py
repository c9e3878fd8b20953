"""Gives an adapter, and its submodules, the names of the library that it stands in for."""

import dis
import functools
import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from neve.compat.import_only import IMPORT_ONLY
from neve.compat.refusals import lacking, lacks

_ADAPTERS = "neve.compat."


def stand_in(name: str) -> None:
    """The module `name` calls this while it is imported, and is replaced."""
    for module in with_submodules(importlib.import_module(_ADAPTERS + name)):
        explain_absent_names(module)
        sys.modules[module.__name__.removeprefix(_ADAPTERS)] = module
    sys.meta_path.append(_AbsentSubmodules(name))


def with_submodules(adapter: ModuleType) -> list[ModuleType]:
    below = pkgutil.walk_packages(getattr(adapter, "__path__", []), f"{adapter.__name__}.")
    return [adapter, *(importlib.import_module(found.name) for found in below)]


def explain_absent_names(module: ModuleType) -> None:
    """Also lets the module's import-only names resolve."""
    vars(module)["__getattr__"] = functools.partial(_absent_name, module.__name__.removeprefix(_ADAPTERS))


def _import_only(module: str) -> list[list[str]]:
    tables = (table for package, table in IMPORT_ONLY.items() if package is None or package in sys.modules)
    return [table[module] for table in tables if module in table]


def _absent_name(module: str, name: str) -> Any:
    if any(name in names for names in _import_only(module)):
        return lacking(f"{module}.{name}")
    if module in sys.modules and _import_only(f"{module}.{name}"):
        return importlib.import_module(f"{module}.{name}")
    # `from module import name` would put its own words in place of an AttributeError's.
    caller = sys._getframe(1)
    if caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:
        raise ImportError(lacks(f"{module}.{name}"), name=module)
    raise AttributeError(lacks(f"{module}.{name}"))


class _AbsentSubmodules:
    """The last finder to be asked. It also loads the modules that hold only import-only names."""

    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(self._prefix):
            return None
        if _import_only(name):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        # Engines probe with `importlib.util.find_spec`, which must answer None.
        if sys._getframe(2).f_globals["__name__"] == "importlib.util":
            return None
        raise ModuleNotFoundError(lacks(name), name=name)

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a plain one."""

    exec_module = staticmethod(explain_absent_names)
