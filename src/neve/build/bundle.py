"""Finds prebuilt modules, and checks them before they are opened."""

import hashlib
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from neve.build.arch import Target, parse_target
from neve.build.errors import BuildError
from neve.build.manifest import MANIFEST, Entry, read_manifest
from neve.build.packaged import installed, packaged
from neve.build.recipe import Recipe
from neve.build.version import __version__

WHEEL_FOLDER = "neve_bundles"


@dataclass(frozen=True)
class Prebuilt:
    folder: Path
    entry: Entry

    @property
    def module(self) -> Path:
        return self.folder / self.entry.file

    @property
    def target(self) -> Target:
        return parse_target(self.entry.target)

    def check(self) -> None:
        """Raises unless this process can load it, and its files are the ones that were built."""
        import tvm_ffi

        entry, ffi = self.entry, tvm_ffi.__version__
        for compatible, theirs, ours in (
            (entry.platform == platform.machine(), entry.platform, platform.machine()),
            # tvm-ffi's C interface changes with the second number alone.
            (Version(entry.tvm_ffi).release[:2] == Version(ffi).release[:2], f"tvm-ffi {entry.tvm_ffi}", ffi),
            (Version(entry.neve) <= Version(__version__), f"neve {entry.neve}", __version__),
        ):
            if not compatible:
                raise BuildError(f"{self.folder / MANIFEST} says that {entry.file} is for {theirs}, but this is {ours}")
        for path, digest in ((self.module, entry.sha256), (self.folder / entry.runtime, entry.runtime_sha256)):
            try:
                whole = hashlib.sha256(path.read_bytes()).hexdigest() == digest
            except OSError as error:
                raise BuildError(f"cannot read {path}: {error.strerror}") from error
            if not whole:
                raise BuildError(f"{path} is damaged: its SHA-256 is not the manifest's. Copy or build it again")

    def staleness(self, recipe: Recipe) -> str | None:
        """Why it was not built from this recipe's sources and flags. Include folders count where they are present."""
        if self.entry.source_key == recipe.source_key() and self._has_current_headers(recipe):
            return None
        versions = f" (it is from neve {self.entry.neve}, and this is {__version__})" * (self.entry.neve != __version__)
        return f"{self.module} is stale: the sources or flags of {recipe} have changed since it was built{versions}"

    def _has_current_headers(self, recipe: Recipe) -> bool:
        present = [folder.is_dir() for folder in recipe.include_dirs]
        if not any(present) or self.entry.include_key == recipe.include_key():
            return True
        # That key covers all the folders at once. With only some of them, their headers are compared one by one.
        return not all(present) and bool(self.entry.headers) and all(map(recipe.still_has, self.entry.headers))


def bundles_in(folder: Path) -> list[Path]:
    """The folder itself, or the bundles that it holds, which may be in a folder for each capability."""
    for depth in ("", "*/", "*/*/"):
        if found := sorted(path.parent for path in folder.glob(depth + MANIFEST)):
            return found
    raise BuildError(f"{folder} is not a bundle: it has no {MANIFEST}")


def bundle_folders() -> list[Path]:
    """Returns them in the order searched: NEVE_BUNDLE_PATH, the Nix package's, installed wheels."""
    listed = [name for name in os.environ.get("NEVE_BUNDLE_PATH", "").split(os.pathsep) if name]
    try:
        found = [bundle for name in listed for bundle in bundles_in(Path(name).expanduser().absolute())]
    except BuildError as error:
        raise BuildError(f"NEVE_BUNDLE_PATH: {error}") from None
    if packaged_bundles := packaged("bundles"):
        found += bundles_in(Path(packaged_bundles))
    found += [manifest.parent for manifest in installed(f"{WHEEL_FOLDER}/*/{MANIFEST}")]
    return list(dict.fromkeys(found))


def all_prebuilt() -> list[Prebuilt]:
    return [Prebuilt(folder, entry) for folder in bundle_folders() for entry in read_manifest(folder)]


def find_prebuilt(
    label: str, target: Target, recipe_for: Callable[[Target], Recipe]
) -> tuple[Prebuilt | None, list[str]]:
    """A current module for the target, or else for an older GPU of its family; and what was stale on the way."""
    stale = []
    usable = [built for built in all_prebuilt() if built.entry.variant == label and built.target.serves(target)]
    for built in sorted(usable, key=lambda built: (built.target == target, built.target.arch), reverse=True):
        if not (reason := built.staleness(recipe_for(built.target))):
            return built, []
        stale.append(reason)
    return None, stale
