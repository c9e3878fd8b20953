"""An operator's arguments as one typed record, from whose annotations its torch schema follows. Needs no framework.

A record is a generic NamedTuple. It holds tensors when it is called or given to the reference, and `Array`s when it
is checked or turned into steps. Its first fields may be records themselves, such as the two operands of a GEMM.
"""

import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from neve.runtime.checks import as_float, as_integer

A = TypeVar("A")
"""A tensor, or an `Array` that describes one."""
R = TypeVar("R", bound=tuple[Any, ...])


class Role(NamedTuple):
    is_tensor: bool = True
    is_strided: bool = False
    is_written: bool = False
    is_output: bool = False
    is_hint: bool = False
    is_per_call: bool = False


Rows = Annotated[A, Role()]
"""An input whose last dimension is contiguous."""
Strided = Annotated[A, Role(is_strided=True)]
"""An input with any strides."""
Updated = Annotated[A, Role(is_written=True)]
"""Rows that the call changes in place."""
StridedUpdated = Annotated[A, Role(is_strided=True, is_written=True)]
Output = Annotated[A | Any, Role(is_written=True, is_output=True)]
"""A result. Where the caller leaves it None, it is allocated before the reference or the steps see it."""
StridedOutput = Annotated[A | Any, Role(is_strided=True, is_written=True, is_output=True)]
Hint = Annotated[A, Role(is_tensor=False, is_hint=True)]
"""An integer that torch.compile need not know while it traces, as it is checked again when the op runs."""
PerCall = Annotated[A, Role(is_tensor=False, is_per_call=True)]
"""An integer that changes with every call. It is no part of the cache's key, so steps may only hand it to a kernel."""

_INT64_MAX = 2**63 - 1
_OPTION = Role(is_tensor=False)
# For each type of option, its name in a schema and what checks and normalises a value.
_OPTION_TYPES: dict[Any, tuple[str, Callable[[str, Any], Any]]] = {
    float: ("float", as_float),
    int: ("SymInt", lambda name, value: min(as_integer(name, value), _INT64_MAX)),
    bool: ("bool", lambda name, value: bool(value)),
    str: ("str", lambda name, value: value),
    tuple[int, ...]: ("SymInt[]", lambda name, values: tuple(values)),
}


Picker = Callable[[list[Any]], Sequence[Any]]


def picker(slots: Sequence[int]) -> Picker:
    """Takes those of a call's flat values, in a fraction of a comprehension's time."""
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


class Field(NamedTuple):
    path: str
    """Its place in the record, as in "x.scale"."""
    name: str
    """What the caller knows it by."""
    role: Role
    is_optional: bool
    schema_type: str
    normalize: Callable[[str, Any], Any]


class Record(Generic[R]):
    """Converts between a record and the flat values that a torch op takes.

    Args:
        names: the public names of the fields whose paths are not those.
        required: the paths of fields that may be None in the record, but not for this operator.
    """

    def __init__(self, kind: type[R], names: Mapping[str, str] = {}, required: Iterable[str] = ()) -> None:
        self._kind = kind
        self._parts: list[tuple[Any, int, int]] = []
        fields: list[Field] = []
        for path, hint in typing.get_type_hints(kind, include_extras=True).items():
            part = typing.get_origin(hint) or hint
            if not hasattr(part, "_fields"):
                fields.append(_read_field(path, hint))
                continue
            assert len(fields) == (self._parts[-1][2] if self._parts else 0), "a record's parts must come first"
            self._parts.append((part, len(fields), len(fields) + len(part._fields)))
            fields += _read_fields(part, f"{path}.")
        self._part_count, self._rest = len(self._parts), self._parts[-1][2] if self._parts else 0
        self.fields = tuple(
            field._replace(
                name=names.get(field.path, field.path), is_optional=field.is_optional and field.path not in required
            )
            for field in fields
        )

    def flatten(self, record: R) -> list[Any]:
        if self._part_count == 0:
            return [*record]
        if self._part_count == 1:
            return [*record[0], *record[1:]]
        values: list[Any] = []
        for part in record[: self._part_count]:
            values.extend(part)  # The compiler of torch 2.11 cannot trace `+=` here.
        values.extend(record[self._part_count :])
        return values

    def build(self, values: Sequence[Any]) -> R:
        return self._kind(*[part(*values[first:end]) for part, first, end in self._parts], *values[self._rest :])

    def schema_arguments(self) -> str:
        arguments = []
        for slot, field in enumerate(self.fields):
            alias, optional = f"(t{slot}!)" if field.role.is_written else "", "?" if field.is_optional else ""
            arguments.append(f"{field.schema_type}{alias}{optional} {field.path.replace('.', '_')}")
        return ", ".join(arguments)


def _read_fields(kind: Any, prefix: str) -> Iterator[Field]:
    for path, hint in typing.get_type_hints(kind, include_extras=True).items():
        yield _read_field(prefix + path, hint)


def _read_field(path: str, hint: Any) -> Field:
    is_optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
    if is_optional:
        (hint,) = (member for member in typing.get_args(hint) if member is not type(None))
    hint, role = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint, _OPTION)
    schema_type, normalize = ("Tensor", lambda name, value: value) if role.is_tensor else _OPTION_TYPES[hint]
    return Field(path, path, role, is_optional or role.is_output, schema_type, normalize)
