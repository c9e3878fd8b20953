"""Which variants, of which kernels, for which targets, go into a bundle."""

import re
import runpy
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from neve.build.arch import Arch, Target, parse_target
from neve.build.errors import BuildError, UnsupportedError
from neve.build.kernel import Kernel, Variant
from neve.build.own import OwnKernel
from neve.build.recipe import Recipe, include_dir
from neve.build.target import target_of

Choice = tuple[Kernel, Variant]


def own_kernel_files() -> list[Path]:
    return sorted(include_dir().parent.glob("ops/*/kernels.py"))


def read_kernels(files: Iterable[Path], *, samples: slice | None = None) -> list[Choice]:
    """Every variant of each `Kernel` that the files define, by itself or in a list; or those of their SAMPLES."""
    choices: list[Choice] = []
    names: dict[str, Path] = {}
    for file in dict.fromkeys(file.resolve() for file in files):
        sys.path.insert(0, str(file.parent))
        try:
            defined = runpy.run_path(str(file))
        except Exception as error:  # The file is the user's, and may raise anything.
            raise BuildError(f"{file} failed: {error!r}") from error
        finally:
            sys.path.remove(str(file.parent))
        values = (x for value in defined.values() for x in (value if isinstance(value, list | tuple) else [value]))
        if not (kernels := dict.fromkeys(value for value in values if isinstance(value, Kernel))):
            raise BuildError(f"{file} defines no neve.build.Kernel")
        for kernel in kernels:
            if kernel.name in names:
                raise BuildError(f"there are two kernels named {kernel.name}, in {names[kernel.name]} and {file}")
            names[kernel.name] = file
        every = [(kernel, variant) for kernel in kernels for variant in kernel.variants]
        choices += defined.get("SAMPLES", every)[samples] if samples else every
    return choices


def _spelling(label: str) -> tuple[str, ...]:
    """The same for labels that differ in spaces or in the order of their constants."""
    name, *constants = re.split(r"[\[\],]", "".join(label.split()))
    return (name, *sorted(filter(None, constants)))


def matching(choices: Sequence[Choice], globs: Sequence[str]) -> list[Choice]:
    """A glob is for a kernel's name or a variant's label. Only * and ? are special, as labels hold brackets."""
    kept: set[int] = set()
    for glob in globs:
        pattern = re.compile(re.escape(glob.replace(" ", "")).replace(r"\*", ".*").replace(r"\?", "."))
        hits = {
            i
            for i, (kernel, variant) in enumerate(choices)
            if pattern.fullmatch(kernel.name)
            or pattern.fullmatch(kernel.label(variant).replace(" ", ""))
            or _spelling(glob) == _spelling(kernel.label(variant))
        }
        if not hits:
            raise ValueError(f"no variant matches {glob!r}; `neve list --variants` shows them all")
        kept |= hits
    return [choice for i, choice in enumerate(choices) if i in kept or not globs]


def read_record(path: Path, choices: Sequence[Choice]) -> list[tuple[Choice, Target | None]]:
    """The lines that NEVE_RECORD writes: `variant for target`. One written by hand may leave the target out."""
    by_spelling = {_spelling(kernel.label(variant)): (kernel, variant) for kernel, variant in choices}
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    recorded = []
    for number, line in enumerate(lines, 1):
        if not (words := " ".join(line.partition("#")[0].split())):
            continue
        label, _, target = words.partition(" for ")
        try:
            if _spelling(label) not in by_spelling:
                raise ValueError(f"there is no variant {label}; kernels of your own need --kernels")
            recorded.append((by_spelling[_spelling(label)], parse_target(target) if target else None))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not recorded:
        raise ValueError(f"{path} lists no variant")
    return recorded


def recipes_for(
    choices: Iterable[Choice], archs: Sequence[Arch], left_out: Callable[[str], None], beside: Sequence[Arch] = ()
) -> list[Recipe]:
    """Leaves out our modules that gain nothing over one for an older GPU of its family, in `archs` or `beside`.

    `left_out` hears once of each kernel that cannot serve one of the architectures.
    """
    recipes: list[Recipe] = []
    refusals: dict[tuple[Kernel, Arch], list[UnsupportedError]] = {}
    for kernel, variant in choices:
        targets: list[Target] = []
        for arch in sorted({*archs, *beside}):
            try:
                recipe = kernel.recipe(variant, target := target_of(arch, kernel.archs))
            except UnsupportedError as error:
                if arch in archs:
                    refusals.setdefault((kernel, arch), []).append(error)
                continue
            stand_ins = [older for older in targets if older.serves(target) and not target.arch.ptx]
            if not isinstance(kernel, OwnKernel) or all(kernel.gains_over(variant, x, target) for x in stand_ins):
                targets.append(target)
                recipes += [recipe] * (arch in archs)
    for (kernel, arch), errors in refusals.items():
        is_partial = any(
            recipe.name == kernel.name and recipe.target.machine.capability == arch.capability for recipe in recipes
        )
        left_out(f"{kernel.name} is {'only partly' if is_partial else 'not'} built for {arch}: {errors[0]}")
    return recipes
