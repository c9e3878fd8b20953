"""Everything that decides a module's bytes, and the digests of it that name the module."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from neve.build.arch import Target
from neve.build.errors import BuildError
from neve.build.toolchain import Toolchain

# Includes under any #if count. One that a macro names is not followed.
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]', re.MULTILINE)


def include_dir() -> Path:
    """The folder of neve's CUDA headers, which every kernel has on its include path."""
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
        """Of the sources, the headers beside them and neve's, the flags and the target."""
        return _digest(_digest_includes(self.sources, [include_dir()]), self.flags, self.libraries, self.link_flags)

    def include_key(self) -> str:
        """Also of the headers in `include_dirs`, which a machine that only runs the kernel need not have."""
        return _digest(_digest_includes(self.sources, [*self.include_dirs, include_dir()])) if self.include_dirs else ""

    def cache_key(self, toolchain: Toolchain) -> str:
        """Also of the compilers, and of every other header."""
        # nvcc includes the runtime's header unasked.
        roots = (*self.sources, toolchain.toolkit.include / "cuda_runtime.h")
        return _digest(
            self.name, self.source_key(), _digest_includes(roots, self.search_path(toolchain)), toolchain.identity
        )


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _digest_includes(roots: Sequence[Path], search_path: Sequence[Path]) -> list[str]:
    """The digests of the files and of all that they include, in the order met."""
    files = list(roots)
    seen_names: set[tuple[Path | None, bytes]] = set()
    seen_files = set(files)
    digests = []
    for file in files:
        try:
            text = file.read_bytes()
        except OSError as error:
            raise BuildError(f"cannot read {file}: {error.strerror}") from error
        digests.append(hashlib.sha256(text).hexdigest())
        for bracket, name in _INCLUDE.findall(text.removeprefix(b"\xef\xbb\xbf")):
            beside = file.parent if bracket == b'"' else None
            if (beside, name) in seen_names:
                continue
            seen_names.add((beside, name))
            candidates = (folder / os.fsdecode(name) for folder in (beside, *search_path) if folder)
            header = next((candidate for candidate in candidates if candidate.is_file()), None)
            if header and (real := header.resolve()) not in seen_files:
                seen_files.add(real)
                files.append(header)
    return digests
