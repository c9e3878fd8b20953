"""Compiles and links a recipe with ninja.

nvcc hands its arguments, and its input's absolute path, to a shell unquoted. So it never sees a user's paths:
it compiles one-line files that include the sources, and reaches all folders through links. That also keeps paths
out of `__FILE__`, so the same sources give the same bytes anywhere.
"""

import glob
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from neve.build.errors import BuildError
from neve.build.recipe import Recipe
from neve.build.toolchain import Toolchain, find_ninja, knows_option

MODULE = "module.so"
_KILLED = re.compile(r"\[code=(137|-9|9)\]|Killed|signal 9\b")


def compile_module(recipe: Recipe, toolchain: Toolchain, folder: Path, *, jobs: int) -> str:
    """Builds `MODULE` in the empty `folder`, and returns what the compilers said."""
    links = {f"include{i}": target for i, target in enumerate(recipe.search_path(toolchain))}
    flags = [
        f"-ccbin={_as_one_program(toolchain.cxx, folder)}",
        *recipe.flags,
        *recipe.target.tier.defines,
        *(f"-I{name}" for name in links),
    ]
    links |= {f"source{i}": source.parent for i, source in enumerate(recipe.sources)}
    for name, target in links.items():
        (folder / name).symlink_to(target)

    lines = ["rule run", "  command = $line", "  description = $out"]
    objects = []
    for i, source in enumerate(recipe.sources):
        unit, output = f"unit{i}.cu", f"unit{i}.o"
        (folder / unit).write_bytes(b'#include "source%d/%s"\n' % (i, os.fsencode(source.name)))
        stable = _reproducible_flags(toolchain, f"{recipe.name}-{i}")
        lines += _edge(output, [unit], [toolchain.toolkit.nvcc, *flags, *stable, "-c", unit, "-o", output])
        objects.append(output)
    link = [*toolchain.cxx, "-shared", *objects, *_link_flags(recipe, toolchain), "-o", MODULE]
    lines += _edge(MODULE, objects, link)
    (folder / "build.ninja").write_bytes(os.fsencode("\n".join(lines) + "\n"))

    finished = subprocess.run(
        [find_ninja(), f"-j{jobs}"],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    log = re.sub(r"\b(include|source)\d+(?=/|\s)", lambda link: str(links.get(link[0], link[0])), finished.stdout)
    if finished.returncode != 0:
        cause = "\nThe compiler was killed, most likely for lack of memory." if _KILLED.search(log) else ""
        sources = "".join(f"\nunit{i}.cu includes {source}" for i, source in enumerate(recipe.sources))
        raise BuildError(f"compiling {recipe} failed:\n{log.strip()}{sources}{cause}")
    return log


def _as_one_program(command: Sequence[str], folder: Path) -> str:
    """nvcc takes only a path for its host compiler."""
    if len(command) == 1:
        return command[0]
    (folder / "host-compiler").write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'))
    (folder / "host-compiler").chmod(0o755)
    return "./host-compiler"


def _reproducible_flags(toolchain: Toolchain, unit: str) -> list[str]:
    """Keeps the process id, a random suffix and the folder's path out of the code. `unit` is unique in a module."""
    # The first is newer than nvcc 12.8, and the second is undocumented.
    optional = {"--frandom-seed": "", "--orig_src_path_name": "-Xcudafe="}
    known = (f"{stage}{name}={unit}" for name, stage in optional.items() if knows_option(toolchain.toolkit, name))
    return ["--objdir-as-tempdir", *known]


def _link_flags(recipe: Recipe, toolchain: Toolchain) -> list[str | Path]:
    from tvm_ffi import libinfo

    # By path, so that no other runtime on the linker's path is taken. The module records only their names.
    flags: list[str | Path] = [toolchain.toolkit.runtime, libinfo.find_libtvm_ffi()]
    folder = toolchain.toolkit.runtime.parent
    for library in recipe.libraries:
        # NVIDIA's wheels hold only the versioned name. No run path is recorded: the loader finds the library.
        versioned = sorted(folder.glob(f"lib{glob.escape(library)}.so.*"))
        flags += versioned[:1] or [f"-L{folder}", f"-L{folder / 'stubs'}", f"-l{library}"]
    # Template-heavy kernels hold undefined functions that are never called. Hardened toolchains, nixpkgs' among
    # them, link with `-z now`, under which such a module fails to load; the last flag wins.
    return [*flags, "-Wl,-z,lazy", *recipe.link_flags]


def _edge(output: str, inputs: Sequence[str], command: Sequence[str | Path]) -> list[str]:
    line = shlex.join(map(str, command))
    if re.search(r"[\r\n]", line):
        raise BuildError(f"a path in this command holds a line break, which ninja cannot pass on: {line!r}")
    return [f"build {output}: run {' '.join(inputs)}", f"  line = {line.replace('$', '$$')}"]
