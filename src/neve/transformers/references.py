"""Knows a layer by its code: transformers spells each model out, so hundreds of layers have one of a few forwards."""

import ast
import functools
import importlib
import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

import torch

from neve.nn.serving import own_class


def first_alike(layer: torch.nn.Module, references: Iterable[str]) -> str | None:
    """The first of these classes whose forward has the layer's statements. Each is named as in "llama.LlamaMLP"."""
    body = _body_of(own_class(layer).forward)
    return None if body is None else next((name for name in references if _reference_body(name) == body), None)


def is_from_transformers(function: Any) -> bool:
    """Its decorators must be too, or from the `kernels` package, although they take on the name of what they wrap."""
    while getattr(function, "__globals__", {}).get("__name__", "").startswith(("transformers.", "kernels.")):
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


@functools.cache
def _reference_body(name: str) -> str | None:
    model, _, class_name = name.partition(".")
    try:
        return _body_of(
            getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), class_name).forward
        )
    except (ImportError, AttributeError):
        return None


@functools.cache
def _body_of(function: Any) -> str | None:
    if not is_from_transformers(function):
        return None
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return None
    for node in ast.walk(definition):
        if isinstance(node, ast.Call):
            node.keywords.sort(key=lambda keyword: keyword.arg or "")
    return "".join(map(ast.dump, definition.body[ast.get_docstring(definition) is not None :]))
