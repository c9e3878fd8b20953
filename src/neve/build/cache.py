"""The cache of compiled modules: `<cache>/v1/<kernel>-<key>/<the module's SHA-256>.so`.

A module appears by one rename, and its name proves that it is whole. Locks only save work.
"""

import contextlib
import hashlib
import os
import platform
import re
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from neve.build.errors import BuildError
from neve.build.jobs import job_limit
from neve.build.ninja import MODULE, compile_module
from neve.build.recipe import Recipe
from neve.build.toolchain import Toolchain

LOG = "build.log"
STAGING_FILE = r"[0-9a-f]{32}\.part"
_ENTRY_NAME = re.compile(r".+-[0-9a-f]{32}")
_ENTRY_FILE = re.compile(rf"lock|builder|build\.log|[0-9a-f]{{64}}\.so|{STAGING_FILE}")


def cache_dir() -> Path:
    try:
        if chosen := os.environ.get("NEVE_CACHE_DIR"):
            return Path(chosen).expanduser().absolute()
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "neve"
    except RuntimeError as error:
        raise BuildError("there is no home folder for compiled kernels: set NEVE_CACHE_DIR") from error


def entries() -> list[Path]:
    """The folders that hold nothing but what neve wrote. An entry's time of modification is that of its last use."""
    return sorted(filter(_is_entry, cache_dir().glob("v1/*-*")))


def _is_entry(folder: Path) -> bool:
    """The cache may lie in a folder that other programs use too."""
    if not _ENTRY_NAME.fullmatch(folder.name) or not folder.is_dir() or folder.is_symlink():
        return False
    return all(_ENTRY_FILE.fullmatch(file.name) and not file.is_dir() for file in folder.iterdir())


def check_private(folder: Path) -> None:
    if folder.is_dir() and folder.stat().st_mode & stat.S_IWOTH:
        raise BuildError(
            f"any user could put code into the kernel cache at {folder}: run chmod o-w on it, or set NEVE_CACHE_DIR"
        )


def _entry(recipe: Recipe, toolchain: Toolchain) -> Path:
    entry = cache_dir() / "v1" / f"{recipe.name}-{recipe.cache_key(toolchain)[:32]}"
    with contextlib.suppress(PermissionError):
        for folder in (cache_dir(), entry.parent, entry):
            check_private(folder)
    return entry


def holds(recipe: Recipe, toolchain: Toolchain) -> bool:
    return _whole_module(_entry(recipe, toolchain)) is not None


@contextlib.contextmanager
def obtain(recipe: Recipe, toolchain: Toolchain, quiet: bool = False) -> Iterator[Path]:
    """The recipe's module, from the cache or newly compiled. Its compilers' `LOG` lies beside it."""
    entry = _entry(recipe, toolchain)
    if module := _whole_module(entry):
        with contextlib.suppress(OSError):
            os.utime(entry)
        yield module
        return
    with _lock(entry, recipe):
        if module := _whole_module(entry):
            yield module
            return
        # A folder of its own, so that the compiler of a killed process cannot write into this build.
        with tempfile.TemporaryDirectory(prefix="neve-") as name:
            folder, start = Path(name), time.monotonic()
            if not quiet:
                print(f"neve: compiling {recipe}", file=sys.stderr, flush=True)
            log = compile_module(recipe, toolchain, folder, jobs=job_limit())
            if _entry(recipe, toolchain) != entry:
                raise BuildError(f"a source of {recipe} changed while it was compiling: try again")
            (folder / LOG).write_text(log, encoding="utf-8")
            if not quiet:
                print(f"neve: compiled {recipe.name} in {time.monotonic() - start:.1f} s", file=sys.stderr, flush=True)
            yield _publish(folder, entry)


def _name_of(module: Path) -> str:
    return f"{hashlib.sha256(module.read_bytes()).hexdigest()}.so"


def _whole_module(entry: Path) -> Path | None:
    with contextlib.suppress(OSError):
        return next((module for module in sorted(entry.glob("*.so")) if module.name == _name_of(module)), None)
    return None


@contextlib.contextmanager
def _lock(entry: Path, recipe: Recipe) -> Iterator[None]:
    import filelock

    try:
        for folder in (cache_dir(), entry.parent, entry):
            folder.mkdir(mode=0o775, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=entry).close()
    except OSError as error:
        raise BuildError(
            f"cannot write to the kernel cache {cache_dir()} ({error.strerror}): set NEVE_CACHE_DIR to another folder"
        ) from error
    lock, builder = filelock.FileLock(entry / "lock"), entry / "builder"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            try:
                held.enter_context(lock.acquire(timeout=1))
            except filelock.Timeout:
                who = builder.read_text(errors="replace") if builder.exists() else "another process"
                print(f"neve: waiting for {who}, which is compiling {recipe}", file=sys.stderr, flush=True)
                held.enter_context(lock.acquire())
            held.callback(builder.unlink, missing_ok=True)
            builder.write_text(f"process {os.getpid()} on {platform.node()}")
        yield


def _publish(folder: Path, entry: Path) -> Path:
    """The module's place in the cache; or, if it cannot be stored, where it was built."""
    module = entry / _name_of(folder / MODULE)
    try:
        for built, published in ((folder / LOG, entry / LOG), (folder / MODULE, module)):
            write_atomically(published, built.read_bytes())
    except OSError as error:
        print(f"neve: could not store the module in {entry}: {error}", file=sys.stderr)
        return folder / MODULE
    return module


def write_atomically(path: Path, content: bytes) -> None:
    staging = path.with_name(f"{uuid.uuid4().hex}.part")
    try:
        staging.write_bytes(content)
        staging.chmod(staging.stat().st_mode & ~stat.S_IWOTH)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)
