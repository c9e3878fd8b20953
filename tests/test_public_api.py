"""Programs rely on every name, argument and default in public_api.txt. Lines may be added, and keywords appended."""

import inspect
import typing
from pathlib import Path

import pytest

import neve
from neve.cli import main

PINNED = Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines()
INTERNAL = (
    "encoding",
    "recipe",
    "load_for",
    "served_target",
    "label",
    "extra_repr",
    "get_extra_state",
    "set_extra_state",
)


def signature(name, function):
    parameters = [own.replace(annotation=own.empty) for own in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([own for own in parameters if own.name != 'self'])}"


def describe(prefix, module, names):
    for name in names:
        value = getattr(module, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{prefix}.{name}: {value.__base__.__name__}"
            continue
        yield signature(f"{prefix}.{name}", value)
        bases = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("neve.")]
        for member, own in {member: own for base in bases[::-1] for member, own in vars(base).items()}.items():
            if member in INTERNAL:
                continue
            if isinstance(own, property):
                yield f"{prefix}.{name}.{member}"
            elif not member.startswith("_") and inspect.isroutine(getattr(value, member)):
                yield signature(f"{prefix}.{name}.{member}", getattr(value, member))


def commands(prefix, group):
    for name, command in sorted(group.commands.items()):
        words = [
            word
            for own in command.params
            if not getattr(own, "hidden", False)
            for word in own.opts + own.secondary_opts
        ]
        yield " ".join([prefix, name, *words])
        yield from commands(f"{prefix} {name}", command) if hasattr(command, "commands") else ()


def without_jax():
    return [
        *describe("neve", neve, neve.__all__),
        *describe("neve.build", neve.build, neve.build.__all__),
        *describe("neve.compat", neve.compat, ["install"]),
        *describe("neve.nn", neve.nn, neve.nn.__all__),
        *describe("neve.transformers", neve.transformers, neve.transformers.__all__),
        *describe("neve.diffusers", neve.diffusers, neve.diffusers.__all__),
        *commands("neve", main),
    ]


def test_the_public_api_is_as_pinned():
    assert without_jax() == [line for line in PINNED if not line.startswith("neve.jax.")]


def test_jaxs_is_too():
    pytest.importorskip("jax")
    module = neve.jax
    assert list(describe("neve.jax", module, module.__all__)) == [x for x in PINNED if x.startswith("neve.jax.")]


@pytest.mark.parametrize("name", [name for name in neve.__all__ if typing.get_overloads(getattr(neve, name))])
def test_overloads_take_what_the_function_does(name):
    function = getattr(neve, name)
    for overload in typing.get_overloads(function):
        parameters = dict(inspect.signature(overload).parameters)
        if "options" in parameters:
            parameters |= typing.get_type_hints(*typing.get_args(parameters.pop("options").annotation))
        # Without `quant`, the other keywords of quantising must be left out.
        absent = set(inspect.signature(function).parameters) ^ set(parameters)
        assert absent in (set(), {"quant_block", "quant_scale"})
