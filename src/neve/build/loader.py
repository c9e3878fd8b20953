"""Loads a variant: from a bundle, else from the cache, else by compiling it."""

import contextlib
import ctypes
import os
import shlex
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from neve.build import cache
from neve.build.arch import Target
from neve.build.background import BACKGROUND
from neve.build.bundle import bundle_folders, find_prebuilt
from neve.build.driver import driver_version
from neve.build.elf import dependencies
from neve.build.errors import BuildError
from neve.build.packaged import installed
from neve.build.recipe import Recipe
from neve.build.settings import is_on
from neve.build.toolchain import find_toolchain

if TYPE_CHECKING:
    from tvm_ffi import Module


def jit_enabled() -> bool:
    return is_on("NEVE_JIT", default=True)


def load_module(recipe_for: Callable[[Target], Recipe], target: Target) -> "Module":
    recipe, jit = recipe_for(target), jit_enabled()
    if (background := BACKGROUND.get()) is not None:
        background.check_ready(recipe)  # The searches below read all of its sources.
    _record(recipe)
    built, stale = find_prebuilt(recipe.label, target, recipe_for)
    if built:
        built.check()
        return _open(recipe, built.module, built.folder / built.entry.runtime, built.folder)

    try:
        toolchain = find_toolchain([target.machine], driver_version())
    except BuildError as error:
        raise _miss(recipe, stale, str(error) if jit else "NEVE_JIT is off") from None
    if not jit and not cache.holds(recipe, toolchain):
        raise _miss(recipe, stale, "NEVE_JIT is off")
    # The cache may lack a module that was built, if it could not be stored.
    if background is not None and recipe not in background.builds and not cache.holds(recipe, toolchain):
        background.compile(recipe, toolchain)
    for reason in stale:
        warnings.warn(reason, stacklevel=4)
    with cache.obtain(recipe, toolchain) as module:
        return _open(recipe, module, toolchain.toolkit.runtime, toolchain.toolkit.runtime.parent)


def _miss(recipe: Recipe, stale: Iterable[str], why_not_compiled: str) -> BuildError:
    tier = f"NEVE_TIER={recipe.target.tier.name} " * (recipe.target.arch != recipe.target.machine)
    theirs = "" if recipe.is_neves_own else " --kernels FILE"
    command = f"{tier}neve build{theirs} --arch {recipe.target.machine} --only {shlex.quote(recipe.label)} --out DIR"
    searched = ", ".join(map(str, bundle_folders())) or "none is installed"
    lines = [f"{recipe} is in no bundle ({searched}), and cannot be compiled: {why_not_compiled}", *stale]
    return BuildError("\n".join([*lines, f"Build it with\n  {command}\nand add DIR to NEVE_BUNDLE_PATH."]))


def _record(recipe: Recipe) -> None:
    if name := os.environ.get("NEVE_RECORD"):
        try:
            # One short append, so that several processes can share the file.
            with Path(name).expanduser().open("ab+", buffering=0) as record:
                # An editor may have left the last line without its end.
                is_open = record.seekable() and record.tell() > 0 and _last_byte(record.fileno()) != b"\n"
                record.write((b"\n" if is_open else b"") + f"{recipe}\n".encode())
        except OSError as error:
            raise BuildError(f"NEVE_RECORD: cannot write to {name}: {error.strerror}") from error


def _last_byte(descriptor: int) -> bytes:
    return os.pread(descriptor, 1, os.fstat(descriptor).st_size - 1)


def _open(recipe: Recipe, module: Path, runtime: Path, library_folder: Path) -> "Module":
    """Modules name their libraries without paths, and the dynamic loader takes copies that are already open."""
    import tvm_ffi

    try:
        ctypes.CDLL(str(runtime))
        if recipe.libraries:
            folders = [library_folder, *installed("nvidia/*/lib")]
            for name in dependencies(module.read_bytes()).libraries:
                for folder in folders:
                    with contextlib.suppress(OSError):
                        ctypes.CDLL(str(folder / name))
                        break
        return tvm_ffi.load_module(module)
    except (OSError, RuntimeError) as error:
        raise BuildError(f"cannot load {recipe} from {module}: {error}") from error
