"""What the worker tells the process that watches it. Needs no torch."""

from typing import Literal, NamedTuple


class Case(NamedTuple):
    sample: str
    dtype: str


class Started(NamedTuple):
    """If the worker now ends or falls silent, this case is the cause."""

    case: Case


class Compiled(NamedTuple):
    done: int
    needed: int


class Outcome(NamedTuple):
    case: Case
    status: Literal["passed", "refused", "failed"]
    reason: str = ""


Message = Started | Compiled | Outcome
