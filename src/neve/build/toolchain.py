"""Finds nvcc, the CUDA headers and runtime, a C++ compiler and ninja."""

import functools
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from neve.build.arch import Arch
from neve.build.errors import BuildError
from neve.build.packaged import installed, packaged

OLDEST_NVCC = Version("12.8")
SYSTEM_CUDA = Path("/usr/local/cuda")
_OWN_TOOLKIT = "the package's own toolkit"
_SETTINGS = ("NEVE_CUDA_HOME", "CUDA_HOME", "CXX", "PATH")

# NVIDIA's installer, its wheels and nixpkgs; then conda; then Debian.
_INCLUDE_FOLDERS = ("include", "targets/*/include")
_LIBRARY_FOLDERS = ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu")


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: Version
    include: Path
    runtime: Path
    """libcudart.so.N, of the same major version as nvcc."""

    @property
    def include_dirs(self) -> tuple[Path, ...]:
        return tuple(folder for folder in (self.include, self.include / "cccl") if folder.is_dir())


@dataclass(frozen=True)
class Toolchain:
    toolkit: Toolkit
    cxx: tuple[str, ...]
    """A command line, whose first word is an absolute path."""
    identity: str
    """What both compilers say of themselves: part of every cache key."""


class _UnusableToolkit(Exception):
    pass


def find_toolchain(archs: Iterable[Arch] = (), driver: tuple[int, int] | None = None) -> Toolchain:
    """The first toolkit that builds for all of `archs`, and whose modules a driver for that CUDA version runs."""
    found = _find_toolchain(frozenset(archs), driver, *(os.environ.get(name, "") for name in _SETTINGS))
    # nvcc adds these to every command.
    extra = [
        f"{name}={os.environ[name]}" for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS") if os.environ.get(name)
    ]
    return replace(found, identity=", ".join([found.identity, *extra]))


@functools.cache
def served_by_nvcc(toolkit: Toolkit) -> set[int]:
    """The architectures that it builds for, as numbers such as 90."""
    return set(map(int, re.findall(r"sm_(\d+)", _output(toolkit.nvcc, "--list-gpu-code"))))


@functools.cache
def knows_option(toolkit: Toolkit, option: str) -> bool:
    """Whether nvcc lists the option, or itself passes it to one of its stages."""
    return option in _output(toolkit.nvcc, "--help") + _output(toolkit.nvcc, "--dryrun", "-c", "probe.cu")


@functools.cache
def _find_toolchain(
    archs: frozenset[Arch], driver: tuple[int, int] | None, chosen_home: str, cuda_home: str, cxx_name: str, path: str
) -> Toolchain:
    searched: list[str] = []
    passed_over: list[str] = []
    for origin, nvcc in _nvcc_candidates(chosen_home, cuda_home, path):
        try:
            _check_fit(toolkit := _inspect(nvcc), archs, driver)
        except _UnusableToolkit as reason:
            searched.append(f"{origin}: {reason}")
            if nvcc and origin.endswith("CUDA_HOME"):
                passed_over.append(origin)
            continue
        if passed_over and origin != passed_over[0]:
            reason_given = next(line for line in searched if line.startswith(passed_over[0]))
            warnings.warn(f"{reason_given}; using {toolkit.nvcc} instead", stacklevel=3)
        cxx = _find_cxx(cxx_name, path, own_toolkit=origin == _OWN_TOOLKIT)
        # The first word of a compiler's banner is the name that it was called by.
        cxx_version = _output(*cxx, "--version").partition("\n")[0].partition(" ")[2]
        options = itertools.dropwhile(lambda word: not word.startswith("-"), cxx)
        return Toolchain(toolkit, cxx, " ".join([f"nvcc {toolkit.version}, {cxx_version}", *options]))
    remedy = "install NVIDIA's wheels: pip install 'cuda-toolkit[nvcc,cccl,cudart]==13.0.*'"
    if driver and driver[0] < 13:  # The wheels of CUDA 12 have no nvcc.
        remedy = "update the driver to 580 or later"
    raise BuildError(
        f"no usable CUDA toolkit {OLDEST_NVCC} or later was found. Searched:\n  "
        + "\n  ".join(searched)
        + f"\nSet CUDA_HOME, or {remedy}"
    )


def _check_fit(toolkit: Toolkit, archs: Iterable[Arch], driver: tuple[int, int] | None) -> None:
    # A driver runs machine code from any toolkit of its own major version.
    if driver and driver[0] < toolkit.version.major:
        raise _UnusableToolkit(f"{toolkit.nvcc} is version {toolkit.version}, but the driver is for CUDA {driver[0]}")
    if unknown := sorted(arch for arch in archs if arch.number not in served_by_nvcc(toolkit)):
        raise _UnusableToolkit(f"nvcc {toolkit.version} cannot build for {', '.join(map(str, unknown))}")


def _nvcc_candidates(chosen_home: str, cuda_home: str, path: str) -> Iterator[tuple[str, Path | None]]:
    yield from (("NEVE_CUDA_HOME", nvcc) for nvcc in _nvccs_in(chosen_home))
    # Many hosts set CUDA_HOME for every program, and it must not change the bytes that a Nix package builds.
    if own_home := packaged("cuda_home"):
        yield _OWN_TOOLKIT, Path(own_home, "bin/nvcc")
    yield from (("CUDA_HOME", nvcc) for nvcc in _nvccs_in(cuda_home))
    if not _nvccs_in(cuda_home):
        yield "CUDA_HOME", None
    on_path = filter(None, (shutil.which("nvcc", path=folder) for folder in path.split(os.pathsep)))
    candidates = dict.fromkeys(Path(found).absolute() for found in on_path)
    yield from (("PATH", nvcc) for nvcc in candidates)
    if not candidates:
        yield "PATH", None
    yield "NVIDIA's wheels", next(iter(installed("nvidia/cu*/bin/nvcc")), None)
    yield "the usual place", SYSTEM_CUDA / "bin/nvcc"


def _nvccs_in(homes: str) -> list[Path]:
    # CUDA_HOME is often extended like PATH, which leaves colons in it.
    return [Path(home).expanduser().absolute() / "bin/nvcc" for home in homes.split(os.pathsep) if home]


def _inspect(nvcc: Path | None) -> Toolkit:
    if nvcc is None:
        raise _UnusableToolkit("no nvcc")
    if not os.access(nvcc, os.X_OK):
        raise _UnusableToolkit(f"there is no {nvcc}")
    release = re.search(r"\bV(\d+\.\d+\.\d+)", _output(nvcc, "--version"))
    if not release:
        raise _UnusableToolkit(f"{nvcc} --version gives no version")
    version = Version(release[1])
    if version < OLDEST_NVCC:
        raise _UnusableToolkit(f"{nvcc} is version {version}")
    runtime_name = f"libcudart.so.{version.major}"
    for root in _roots(nvcc):
        header = _first(root, _INCLUDE_FOLDERS, "cuda_runtime.h")
        runtime = _first(root, _LIBRARY_FOLDERS, runtime_name)
        if header and runtime:
            return Toolkit(nvcc, version, header.parent, runtime)
    raise _UnusableToolkit(f"{nvcc} has no cuda_runtime.h and {runtime_name} beside it")


def _roots(nvcc: Path) -> Iterator[Path]:
    yield nvcc.parent.parent
    # A wrapper script or a link: the real nvcc knows its home.
    if top := re.search(r"^#\$ TOP=(.+)$", _output(nvcc.resolve(), "--dryrun", "-E", "-x", "cu", "-"), re.MULTILINE):
        yield Path(top[1]).resolve()


def _first(root: Path, folders: tuple[str, ...], name: str) -> Path | None:
    return next((file for folder in folders for file in sorted(root.glob(f"{folder}/{name}"))), None)


def _output(*command: Path | str) -> str:
    try:
        return subprocess.run(
            command, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ).stdout
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from error


def _find_cxx(cxx_name: str, path: str, *, own_toolkit: bool) -> tuple[str, ...]:
    # An nvcc often refuses a compiler from elsewhere, so each toolkit gets the one that it came with.
    chosen = (packaged("cxx") if own_toolkit else None) or cxx_name
    names = [chosen] if chosen else ["g++", "c++", "clang++", *filter(None, [packaged("cxx")])]
    for name in names:
        # As for make, CXX is a command line, such as "ccache g++". A path with spaces needs no quotes.
        program, *arguments = [name] if shutil.which(name, path=path) else shlex.split(name) or [name]
        if found := shutil.which(program, path=path):
            return str(Path(found).absolute()), *arguments
    raise BuildError(f"no C++ compiler was found as {' or '.join(names)}: install g++, or set CXX to a compiler's path")


def find_ninja() -> Path:
    # A virtual environment's scripts are on PATH only while it is activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if found := shutil.which(packaged("ninja") or "ninja", path=path):
        return Path(found).absolute()
    raise BuildError("ninja was not found beside Python or on PATH: pip install ninja")
