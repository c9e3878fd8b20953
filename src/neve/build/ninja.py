"""Compiles and links a recipe with ninja.

nvcc hands its arguments, and its input's absolute path, to a shell unquoted. So it never sees a user's paths:
it compiles one-line files that include the sources, and reaches the include folders through links.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from neve.build.recipe import Recipe
from neve.build.toolchain import Toolchain, find_ninja
from neve.errors import BuildError

MODULE = "module.so"
_KILLED = re.compile(r"\[code=(137|-9|9)\]|Killed|signal 9\b")


def compile_module(recipe: Recipe, toolchain: Toolchain, folder: Path) -> str:
    """Builds `MODULE` in the empty `folder`, and returns what the compilers said."""
    links = {f"include{i}": target for i, target in enumerate(recipe.search_path(toolchain))}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    compile_flags = [f"-ccbin={toolchain.cxx}", *recipe.flags, *(f"-I{name}" for name in links)]

    lines = ["rule run", "  command = $line", "  description = $out"]
    objects = []
    for i, source in enumerate(recipe.sources):
        unit, output = f"unit{i}.cu", f"unit{i}.o"
        (folder / unit).write_bytes(b'#include "%s"\n' % os.fsencode(source))
        lines += _edge(output, [unit], [toolchain.toolkit.nvcc, *compile_flags, "-c", unit, "-o", output])
        objects.append(output)
    lines += _edge(MODULE, objects, [toolchain.cxx, "-shared", *objects, *_link_flags(recipe, toolchain), "-o", MODULE])
    (folder / "build.ninja").write_bytes(os.fsencode("\n".join(lines) + "\n"))

    finished = subprocess.run(
        [find_ninja(), *_job_limit()],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    log = re.sub(r"\binclude\d+\b", lambda link: str(links.get(link[0], link[0])), finished.stdout)
    if finished.returncode != 0:
        cause = "\nThe compiler was killed, most likely for lack of memory." if _KILLED.search(log) else ""
        sources = "".join(f"\nunit{i}.cu includes {source}" for i, source in enumerate(recipe.sources))
        raise BuildError(f"compiling {recipe} failed:\n{log.strip()}{sources}{cause}")
    return log


def _link_flags(recipe: Recipe, toolchain: Toolchain) -> list[str | Path]:
    from tvm_ffi import libinfo

    # By path, so that no other runtime on the linker's path is taken. The module records only their names.
    flags: list[str | Path] = [toolchain.toolkit.runtime, libinfo.find_libtvm_ffi()]
    if recipe.libraries:
        folder = toolchain.toolkit.runtime.parent
        # The driver's stub is for linking alone: on a run-time path it would hide the real driver.
        flags += [f"-L{folder}", f"-L{folder / 'stubs'}", "-Xlinker", f"-rpath={folder}"]
        flags += [f"-l{library}" for library in recipe.libraries]
    # Template-heavy kernels hold undefined functions that are never called. Hardened toolchains, nixpkgs' among
    # them, link with `-z now`, under which such a module fails to load; the last flag wins.
    return [*flags, "-Wl,-z,lazy", *recipe.link_flags]


def _edge(output: str, inputs: Sequence[str], command: Sequence[str | Path]) -> list[str]:
    line = shlex.join(map(str, command))
    if re.search(r"[\r\n]", line):
        raise BuildError(f"a path in this command holds a line break, which ninja cannot pass on: {line!r}")
    return [f"build {output}: run {' '.join(inputs)}", f"  line = {line.replace('$', '$$')}"]


def _job_limit() -> list[str]:
    jobs = os.environ.get("MAX_JOBS", "").strip()
    if jobs and not (jobs.isdecimal() and int(jobs) > 0):
        raise ValueError(f"MAX_JOBS is {jobs!r}: it must be a positive whole number")
    return [f"-j{int(jobs)}"] if jobs else []
