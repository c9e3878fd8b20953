"""Everything that decides a module's bytes, and the digests of it that name the module."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from neve.build.arch import Target
from neve.build.toolchain import Toolchain
from neve.errors import BuildError

# Includes under any #if count. One that a macro names is not followed.
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]', re.MULTILINE)
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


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

    def search_path(self, toolchain: Toolchain) -> tuple[Path, ...]:
        from tvm_ffi import libinfo

        ffi = (Path(libinfo.find_include_path()), Path(libinfo.find_dlpack_include_path()))
        return tuple(dict.fromkeys((*self.include_dirs, *ffi, *toolchain.toolkit.include_dirs)))

    def key(self, toolchain: Toolchain) -> str:
        """A digest of contents, flags and compilers; never of paths or times."""
        # nvcc includes the runtime's header unasked.
        roots = (*self.sources, toolchain.toolkit.include / "cuda_runtime.h")
        parts = [
            _digest_includes(roots, self.search_path(toolchain)),
            self.flags,
            self.libraries,
            self.link_flags,
            toolchain.identity,
            [os.environ.get(name, "") for name in _NVCC_VARIABLES],
        ]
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
