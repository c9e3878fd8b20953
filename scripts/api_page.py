"""Prints docs/api.md, from the public docstrings."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import neve

MODULES = (neve, neve.nn, neve.transformers, neve.diffusers, neve.jax, neve.compat, neve.build)
_SECTION = re.compile(r"^(Args|Returns|Raises):\n((?: +.*\n?)+)", re.MULTILINE)
# An entry starts at a section's own indentation, and its further lines are indented more.
_ENTRY = re.compile(r"^ {4}(\S.*?): (.*(?:\n {5,}.*)*)", re.MULTILINE)


def public_callables() -> Iterator[tuple[str, Any]]:
    """Each public function and class, and each of a class's methods whose docstring has a section."""
    for module in MODULES:
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (value := getattr(module, name))
            bases = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("neve.")]
            for member in dict.fromkeys(member for base in bases for member in vars(base)):
                method = getattr(value, member, None)
                if not member.startswith("_") and inspect.isroutine(method) and _SECTION.search(_text(method)):
                    yield f"{module.__name__}.{name}.{member}", method


def entries(value: Any, section: str) -> list[tuple[list[str], str]]:
    """The names and the text of each entry of a docstring's Args or Raises."""
    body = dict(_SECTION.findall(_text(value))).get(section, "")
    return [(names.split(", "), " ".join(text.split())) for names, text in _ENTRY.findall(body)]


def _text(value: Any) -> str:
    return inspect.cleandoc(value.__doc__ or "")


def _signature(name: str, value: Any) -> str:
    parameters = inspect.signature(value).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _paragraphs(name: str, value: Any) -> Iterator[str]:
    yield f"## {name}"
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        yield f"`{_signature(name.rpartition('.')[2], value)}`"
    yield _SECTION.sub("", _text(value)).strip()
    if arguments := entries(value, "Args"):
        yield "\n".join(f"- {_in_code(names)}: {text}" for names, text in arguments)
    if result := dict(_SECTION.findall(_text(value))).get("Returns"):
        yield f"**Returns:** {' '.join(result.split())}"
    for errors, text in entries(value, "Raises"):
        yield f"**Raises** {_in_code(errors)} {text}"


def _in_code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    opening = ["# API reference", "`python -m scripts.api_page > docs/api.md` writes this page from the docstrings."]
    return "\n\n".join([*opening, *(text for named in public_callables() for text in _paragraphs(*named))])


if __name__ == "__main__":
    print(page())
