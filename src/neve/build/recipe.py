"""Everything that decides a module's bytes, and the digests of it that name the module."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from neve.build.arch import Target
from neve.build.errors import BuildError
from neve.build.toolchain import Toolchain

# Includes under any #if count.
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]', re.MULTILINE)
_INCLUDE_BY_MACRO = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+[A-Za-z_]", re.MULTILINE)
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def")


def include_dir() -> Path:
    """Every kernel has this folder on its include path.

    Returns:
        The folder of neve's CUDA headers.
    """
    return Path(__file__).resolve().parent.parent / "include"


@dataclass(frozen=True)
class Recipe:
    """One variant of a kernel, for one target."""

    name: str
    label: str
    target: Target
    sources: tuple[Path, ...]
    include_dirs: tuple[Path, ...]
    flags: tuple[str, ...]
    libraries: tuple[str, ...]
    link_flags: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.label} for {self.target}"

    @property
    def is_neves_own(self) -> bool:
        return self.sources[0].resolve().is_relative_to(include_dir().parent)

    def search_path(self, toolchain: Toolchain) -> tuple[Path, ...]:
        from tvm_ffi import libinfo

        ffi = (Path(libinfo.find_include_path()), Path(libinfo.find_dlpack_include_path()))
        return (*self.include_dirs, include_dir(), *ffi, *toolchain.toolkit.include_dirs)

    # The keys are digests of contents, never of paths or times. The first two are stored in bundles:
    # to change how they are computed makes every bundle stale.

    def source_key(self) -> str:
        """A digest of the sources, the headers beside them and neve's, the flags and the target."""
        files = _digest_includes(self.sources, [include_dir()])
        defines = self.target.tier.defines if include_dir() / "neve/tier.cuh" in files else ()
        return _digest(list(files.values()), (*self.flags, *defines), self.libraries, self.link_flags)

    def include_key(self) -> str:
        """Also of the headers in `include_dirs`, which a machine that only runs the kernel need not have."""
        return _digest(list(self._own_files().values())) if self.include_dirs else ""

    def outside_headers(self) -> list[str]:
        """Each header that it takes from `include_dirs`, as its SHA-256, its folder's number and its path there."""
        return [
            f"{digest} {number} {file.relative_to(folder)}"
            for file, digest in self._own_files().items()
            for number, folder in enumerate(self.include_dirs)
            if file.is_relative_to(folder)
        ]

    def still_has(self, header: str) -> bool:
        """Whether one of `outside_headers` is unchanged, or its whole folder is absent."""
        try:
            digest, number, name = header.split(" ", 2)
            folder = self.include_dirs[int(number)]
            return not folder.is_dir() or hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest
        except (OSError, ValueError, IndexError):
            return False

    def _own_files(self) -> dict[Path, str]:
        return _digest_includes(self.sources, [*self.include_dirs, include_dir()], self.include_dirs)

    def cache_key(self, toolchain: Toolchain) -> str:
        """Also of the compilers, and of every other header."""
        # nvcc includes the runtime's header unasked.
        roots = (*self.sources, toolchain.toolkit.include / "cuda_runtime.h")
        digests = list(_digest_includes(roots, self.search_path(toolchain), self.include_dirs).values())
        return _digest(self.name, self.source_key(), digests, toolchain.identity)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _digest_includes(
    roots: Sequence[Path], search_path: Sequence[Path], include_dirs: Sequence[Path] = ()
) -> dict[Path, str]:
    """The digests of the files and of all that they include, in the order met.

    An include that a macro names could be any header beside its file or in `include_dirs`, so they all count.
    """
    files = list(roots)
    seen_names: set[tuple[Path | None, bytes]] = set()
    seen_files = set(files)
    digests = {}
    for file in files:
        try:
            text = file.read_bytes()
        except OSError as error:
            raise BuildError(f"cannot read {file}: {error.strerror}") from error
        digests[file] = hashlib.sha256(text).hexdigest()
        headers: list[Path] = []
        for bracket, name in _INCLUDE.findall(text.removeprefix(b"\xef\xbb\xbf")):
            beside = file.parent if bracket == b'"' else None
            if (beside, name) in seen_names:
                continue
            seen_names.add((beside, name))
            candidates = (folder / os.fsdecode(name) for folder in (beside, *search_path) if folder)
            headers += itertools.islice(filter(Path.is_file, candidates), 1)
        if _INCLUDE_BY_MACRO.search(text):
            nearby = itertools.chain(file.parent.iterdir(), *(folder.rglob("*") for folder in include_dirs))
            headers += sorted(path for path in nearby if path.suffix in _HEADER_SUFFIXES and path.is_file())
        for header in headers:
            if (real := header.resolve()) not in seen_files:
                seen_files.add(real)
                files.append(header)
    return digests
