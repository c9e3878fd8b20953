"""A kernel, described as data."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from neve.build.arch import Target, parse_archs
from neve.build.bundle import find_prebuilt
from neve.build.driver import current_gpu
from neve.build.errors import UnsupportedError
from neve.build.loader import load_module
from neve.build.recipe import Recipe
from neve.build.target import choose_target

if TYPE_CHECKING:
    from tvm_ffi import Module

Constant = int | str
Variant = Mapping[str, Constant]
PathName = str | os.PathLike[str]

_COMMON_FLAGS = ("-std=c++20", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden")


class Kernel:
    """CUDA sources, and the variants of them that may be compiled.

    Args:
        name: of the kernel, in labels and in the names of files.
        sources: the `.cu` files.
        variants: a list of dicts of constants, or a dict of lists for every combination. `head_dim=128` reaches the
            source as `-DHEAD_DIM=128`.
        archs: the architectures that it is for, as in "9.0a". None is all.
        include_dirs: are searched before `include_dir()`.
        flags: for nvcc.
        libraries, link_flags: for the C++ compiler that links.

    Raises:
        ValueError, TypeError: for a name, constant, path or flag that cannot be handed to the compiler as it is.
    """

    def __init__(
        self,
        name: str,
        sources: PathName | Iterable[PathName],
        *,
        variants: Iterable[Variant] | Mapping[str, Sequence[Constant]] = ({},),
        archs: str | Iterable[str] | None = None,
        include_dirs: PathName | Iterable[PathName] = (),
        flags: str | Iterable[str] = (),
        libraries: str | Iterable[str] = (),
        link_flags: str | Iterable[str] = (),
    ) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise ValueError(f"name must be up to 100 letters, digits, '_', '-' and '.', not {name!r}")
        self.name = name
        self.sources = _paths(sources)
        self.variants = _variants(variants)
        self.archs = None if archs is None else parse_archs(archs)
        self.flags, flagged_dirs = _split_include_flags(_words(flags))
        self.include_dirs = _paths(flagged_dirs) + _paths(include_dirs)
        self.libraries, self.link_flags = _words(libraries), _words(link_flags)
        for argument in ("sources", "variants", "archs"):
            if getattr(self, argument) == ():
                raise ValueError(f"{argument} is empty")
        for source in self.sources:
            if re.search(r'["\r\n]', str(source)):
                raise ValueError(f"sources: C cannot include a path with a double quote or a line break: {source}")
        for flag in self.flags:
            if re.search(r"[$`\r\n]", flag):
                raise ValueError(f"flags: nvcc would let a shell expand {flag!r}; put that text in a header")
        self._loaded: dict[Recipe, Module] = {}

    def recipe(self, variant: Variant, target: Target) -> Recipe:
        if variant not in self.variants:
            known = "\n  ".join(map(self.label, self.variants))
            raise UnsupportedError(f"there is no variant {self.label(variant)}. There are:\n  {known}")
        variant = self.variants[self.variants.index(variant)]
        constants = (f"-D{name.upper()}={int(v) if isinstance(v, bool) else v}" for name, v in sorted(variant.items()))
        return Recipe(
            name=self.name,
            label=self.label(variant),
            target=target,
            sources=self.sources,
            include_dirs=self.include_dirs,
            flags=(*_COMMON_FLAGS, *target.flags, *constants, *self.flags),
            libraries=self.libraries,
            link_flags=self.link_flags,
        )

    def load(self, /, **variant: Constant) -> "Module":
        """Finds the variant's module for the current GPU in a bundle or the cache, or compiles it.

        Args:
            variant: the constants.

        Returns:
            The module, whose attributes are its exports.

        Raises:
            UnsupportedError: if there is no such variant, or the kernel is not for this GPU.
            BuildError: if it cannot be built or loaded.
        """
        return self.load_for(choose_target(current_gpu(), self.archs), variant)

    def load_for(self, target: Target, variant: Variant) -> "Module":
        recipe = self.recipe(variant, target)
        if recipe not in self._loaded:
            self._loaded[recipe] = load_module(functools.partial(self.recipe, variant), target)
        return self._loaded[recipe]

    def served_target(self, target: Target, variant: Variant) -> Target:
        """The target of the module that `load_for` gives. A bundle's may be for an older GPU of the same family."""
        built, _ = find_prebuilt(self.recipe(variant, target).label, target, functools.partial(self.recipe, variant))
        return built.target if built else target

    def label(self, variant: Variant) -> str:
        constants = ", ".join(f"{name}={value}" for name, value in variant.items())
        return f"{self.name}[{constants}]" if constants else self.name


def _paths(paths: PathName | Iterable[PathName]) -> tuple[Path, ...]:
    return tuple(Path(path).absolute() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths))


def _words(words: str | Iterable[str]) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else tuple(words)


def _split_include_flags(flags: Iterable[str]) -> tuple[tuple[str, ...], list[str]]:
    """Folders that flags name join `include_dirs`, so that a change to their headers is noticed."""
    others: list[str] = []
    folders: list[str] = []
    words = iter(flags)
    for word in words:
        if match := re.fullmatch(r"(?:-I|--include-path|-isystem|--system-include)[= ]?(.*)", word):
            folders += (match[1] or next(words, "")).split(",")
        else:
            others.append(word)
    return tuple(others), folders


def _variants(variants: Iterable[Variant] | Mapping[str, Sequence[Constant]]) -> tuple[Variant, ...]:
    if isinstance(variants, Mapping):
        for name, values in variants.items():
            if isinstance(values, Constant):
                raise TypeError(f"variants: {name} needs a list of values, not {values!r}")
        variants = [dict(zip(variants, values, strict=True)) for values in itertools.product(*variants.values())]
    listed = tuple(dict(variant) for variant in variants)
    for name, value in (constant for variant in listed for constant in variant.items()):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"variants: {name!r} is not a C identifier")
        if not isinstance(value, Constant) or not re.fullmatch(r"-?[\w:.]+", str(value), re.ASCII):
            raise ValueError(f"variants: {name} must be an integer, a bool or one C token, not {value!r}")
    return listed
