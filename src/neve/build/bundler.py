"""Writes bundles, and verifies them."""

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

from neve.build import cache
from neve.build.bundle import Prebuilt
from neve.build.elf import dependencies
from neve.build.errors import BuildError
from neve.build.jobs import job_limit
from neve.build.manifest import MANIFEST, Entry, manifest_bytes, read_manifest
from neve.build.ninja import MODULE, compile_module
from neve.build.recipe import Recipe
from neve.build.toolchain import Toolchain, find_toolchain
from neve.build.version import __version__

Item = TypeVar("Item")
Result = TypeVar("Result")
OnDone = Callable[[str], None]
Files = dict[str, bytes]

# The stub of the driver is libcuda.so; the real one is libcuda.so.1.
_FORBIDDEN = re.compile(r"lib(torch|c10|python).*|libcuda\.so")
# A first build that was killed leaves such files, and no manifest.
_OWN_FILE = re.compile(rf".+-sm_\w+-[0-9a-f]{{16}}\.so|[0-9a-f]{{16}}-libcudart\.so\.\d+|{cache.STAGING_FILE}")


def _in_parallel(work: Callable[[Item], Result], items: Sequence[Item], on_done: OnDone) -> Iterator[Result]:
    pool = ThreadPoolExecutor(job_limit())
    try:
        futures = {pool.submit(work, item): item for item in items}
        for future in as_completed(futures):
            yield future.result()
            on_done(str(futures[future]))
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(recipe: Recipe, toolchain: Toolchain) -> bytes:
    with tempfile.TemporaryDirectory(prefix="neve-") as folder:
        compile_module(recipe, toolchain, Path(folder), jobs=1)
        return Path(folder, MODULE).read_bytes()


def build_modules(recipes: Sequence[Recipe], on_done: OnDone) -> tuple[list[Entry], Files]:
    """Always from the sources: a bundle is to be trusted, and a cache is only a convenience."""
    import tvm_ffi

    toolchain = find_toolchain(recipe.target.machine for recipe in recipes)
    runtime = toolchain.toolkit.runtime.read_bytes()
    runtime_digest = hashlib.sha256(runtime).hexdigest()
    files = {(runtime_name := f"{runtime_digest[:16]}-{toolchain.toolkit.runtime.name}"): runtime}

    def build(recipe: Recipe) -> Entry:
        keys = recipe.source_key(), recipe.include_key()
        image = _compile(recipe, toolchain)
        if keys != (recipe.source_key(), recipe.include_key()):
            raise BuildError(f"a source of {recipe} changed while it was compiling: try again")
        digest = hashlib.sha256(image).hexdigest()
        files[name := f"{recipe.name}-sm_{recipe.target.machine.code}-{digest[:16]}.so"] = image
        return Entry(
            variant=recipe.label,
            target=str(recipe.target),
            file=name,
            sha256=digest,
            source_key=keys[0],
            include_key=keys[1],
            flags=[*recipe.flags, *recipe.link_flags],
            libraries=list(dependencies(image).libraries),
            runtime=runtime_name,
            runtime_sha256=runtime_digest,
            compiler=toolchain.identity,
            platform=platform.machine(),
            tvm_ffi=tvm_ffi.__version__,
            neve=__version__,
            headers=recipe.outside_headers(),
        )

    return list(_in_parallel(build, recipes, on_done)), files


def existing_entries(folder: Path) -> list[Entry]:
    """What a folder that is about to be written already holds."""
    if (folder / MANIFEST).exists():
        return read_manifest(folder)
    if folder.exists() and not all(_OWN_FILE.fullmatch(file.name) for file in folder.iterdir()):
        raise BuildError(f"{folder} is neither empty nor a bundle")
    return []


def check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.absolute().parents) if path.exists())).close()
    except OSError as error:
        raise BuildError(f"cannot write to {folder}: {error.strerror}") from error


def write_bundle(folder: Path, entries: Sequence[Entry], files: Files) -> None:
    """Adds to the bundle that is there, if any. It changes by one rename, of the manifest, or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        # Builds for several architectures may share the folder. Where there are no locks, they must take turns.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        _add_to_bundle(folder, entries, files)
    finally:
        os.close(lock)


def _add_to_bundle(folder: Path, entries: Sequence[Entry], files: Files) -> None:
    earlier = existing_entries(folder)
    merged = {str(entry): entry for entry in (*earlier, *entries)}.values()
    new = [folder / name for name in files if not (folder / name).exists()]
    try:
        for name, content in (*files.items(), (MANIFEST, manifest_bytes(merged))):
            cache.write_atomically(folder / name, content)
    except OSError as error:
        for path in new:
            path.unlink(missing_ok=True)
        raise BuildError(f"cannot write the bundle {folder}: {error.strerror}") from error
    needed = {name for entry in merged for name in (entry.file, entry.runtime)}
    for name in {name for entry in earlier for name in (entry.file, entry.runtime)} - needed:
        if _OWN_FILE.fullmatch(name):
            (folder / name).unlink(missing_ok=True)


def problems_of(built: Prebuilt) -> list[str]:
    try:
        built.check()
        needs = dependencies(built.module.read_bytes())
    except BuildError as error:
        return [str(error)]
    except ValueError as error:
        return [f"{built.module}: {error}"]
    stubs = [path for path in needs.run_paths if "stubs" in re.split("[/:]", path)]
    return [
        *(f"{built.module} needs {name}" for name in needs.libraries if _FORBIDDEN.fullmatch(name)),
        *(f"{built.module} has the driver's stub on its run path: {path}" for path in stubs),
    ]


def differences(pairs: Sequence[tuple[Recipe, Prebuilt]], on_done: OnDone) -> list[str]:
    """Compiles each recipe again, and compares the bytes."""
    toolchain, built_by_recipe = find_toolchain(recipe.target.machine for recipe, _ in pairs), dict(pairs)

    def compare(recipe: Recipe) -> list[str]:
        built = built_by_recipe[recipe]
        if hashlib.sha256(_compile(recipe, toolchain)).hexdigest() == built.entry.sha256:
            return []
        theirs = built.entry.compiler
        cause = "" if theirs == toolchain.identity else f": it was built by {theirs}, and this is {toolchain.identity}"
        return [f"{built.module} differs from a new build of {recipe}{cause}"]

    return sorted(problem for found in _in_parallel(compare, list(built_by_recipe), on_done) for problem in found)
