"""What the adapters say of the names and arguments that neve does not have."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from neve.build.errors import UnsupportedError


def lacks(name: str) -> str:
    return f"neve does not provide {name}; dir() of the module lists the names that it has"


@functools.cache
def lacking(name: str) -> type:
    """Stands for a name that engines import whether or not they use it. It is a class, so `isinstance` takes it."""

    def refuse_call(self: object, *arguments: Any, **options: Any) -> None:
        raise UnsupportedError(lacks(name))

    return type(name.rpartition(".")[2], (), {"__init__": refuse_call})


def refuse(**arguments: Any) -> None:
    """Each must be off: None, False or 0."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, (int, float)) and value == 0):
            raise UnsupportedError(f"neve does not support the argument {name}")


def screen(
    options: Mapping[str, Any], *, unused: Collection[str], switches: Collection[str], defaults: Mapping[str, Any] = {}
) -> None:
    """Checks the keywords that an adapter does not name.

    The `unused` cannot change the result, and the `switches` must be off. Any other must have its value in `defaults`,
    or be None, as nothing says what its False would mean.
    """
    for name, value in options.items():
        if name not in unused and value is not None and not (name in defaults and value == defaults[name]):
            refuse(**{name: value if name in switches else True})
