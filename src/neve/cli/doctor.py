"""`neve doctor`"""

import contextlib
import functools
import json
import os
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from neve.build import bundler, cache, selection
from neve.build.arch import Arch
from neve.build.bundle import all_prebuilt, bundle_folders, find_prebuilt
from neve.build.driver import DRIVER_REMEDY, current_gpu, driver_version, has_gpu_without_driver
from neve.build.errors import BuildError, UnsupportedError
from neve.build.loader import jit_enabled
from neve.build.target import choose_target
from neve.build.toolchain import Toolchain, find_ninja, find_toolchain


@dataclass(frozen=True)
class Finding:
    status: str
    """"ok", "note" or "problem"."""
    detail: str
    fix: str = ""


def _gpu() -> Finding:
    if has_gpu_without_driver():
        return Finding("problem", "the machine has one, but the driver's library cannot be loaded", DRIVER_REMEDY)
    if (gpu := current_gpu()) is None:
        return Finding("note", "none is visible, so only CPU tensors work", "check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return Finding("ok", "compute capability {}.{}, served by {}".format(*gpu, choose_target(gpu)))


def _driver() -> Finding:
    if (version := driver_version()) is None:
        return Finding("note", "libcuda.so.1 was not found", DRIVER_REMEDY)
    needed = [int(built.entry.runtime.rpartition(".")[2]) for built in all_prebuilt()]
    if _attempt(_toolchain, "").status != "ok":  # The reason may be that every toolkit is too new for the driver.
        with contextlib.suppress(BuildError, ValueError):
            needed += [find_toolchain().toolkit.version.major] if jit_enabled() else []
    if version[0] < max(needed, default=0):
        fix = f"update the driver, or build with CUDA {version[0]}"
        return Finding("problem", f"it runs CUDA {version[0]}.{version[1]}, but kernels are for {max(needed)}", fix)
    return Finding("ok", "for CUDA {}.{}".format(*version))


def _torch() -> Finding:
    try:
        import torch
    except ImportError:
        return Finding("note", "not installed, so kernels can be built but not called", "pip install torch")
    if current_gpu() and not torch.cuda.is_available():
        return Finding(
            "problem", f"{torch.__version__} cannot use the GPU", "install a CUDA build that the driver runs"
        )
    return Finding("ok", torch.__version__)


def _usable_toolchain() -> Toolchain:
    return find_toolchain([Arch(gpu)] if (gpu := current_gpu()) else [], driver_version())


def _check_executable(folder: Path) -> None:
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise BuildError(f"{folder} is on a noexec mount, from which no kernel can be loaded")


def _toolchain() -> Finding:
    if not jit_enabled():
        return Finding("note", "NEVE_JIT is off")
    try:
        toolchain, ninja = _usable_toolchain(), find_ninja()
    except BuildError as error:
        return Finding("note", str(error))
    return Finding("ok", f"{toolchain.identity}: {toolchain.toolkit.nvcc}, {shlex.join(toolchain.cxx)}, {ninja}")


def _cache() -> Finding:
    folder = cache.cache_dir()
    cache.check_private(folder)
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        needed = _attempt(_toolchain, "").status == "ok"
        return Finding("problem" if needed else "note", f"{folder} cannot be written", "set NEVE_CACHE_DIR")
    _check_executable(existing)
    return Finding("ok", f"{folder}, {len(cache.entries())} entries")


def _bundles() -> Finding:
    if problems := [problem for built in all_prebuilt() for problem in bundler.problems_of(built)]:
        raise BuildError("\n".join(dict.fromkeys(problems)))
    for folder in bundle_folders():
        _check_executable(folder)
    choose_target(current_gpu())  # A GPU that is not served at all is a problem, and not a count of 0.
    needed = found = stale = 0
    for kernel, variant in selection.read_kernels(selection.own_kernel_files()):
        with contextlib.suppress(UnsupportedError):  # This GPU does without the variant.
            recipe = kernel.recipe(variant, choose_target(current_gpu(), kernel.archs))
            built, reasons = find_prebuilt(recipe.label, recipe.target, functools.partial(kernel.recipe, variant))
            needed, found, stale = needed + 1, found + bool(built), stale + bool(reasons)
    folders = ", ".join(map(str, bundle_folders())) or "none"
    detail = f"{folders}; {found} of {needed} variants are prebuilt" + f", and {stale} are stale" * bool(stale)
    fix = "neve build --out DIR, and set NEVE_BUNDLE_PATH=DIR"
    if found < needed and _attempt(_toolchain, "").status != "ok":
        return Finding("note" if found else "problem", f"{detail}; the rest cannot be compiled here", fix)
    return Finding("note", detail, fix) if stale else Finding("ok", detail)


def _attempt(examine: Callable[[], Finding], fix: str) -> Finding:
    try:
        return examine()
    except (BuildError, UnsupportedError, ValueError, OSError) as error:
        return Finding("problem", str(error), fix)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(as_json: bool) -> None:
    """Examine the GPU, driver, torch, toolchain, cache and bundles. Exits with 1 if there is a problem."""
    findings = {
        "gpu": _attempt(_gpu, "correct NEVE_ARCHS and NEVE_TIER, or use a GPU of compute capability 7.5 or later"),
        "driver": _attempt(_driver, "mend the bundles first"),
        "torch": _attempt(_torch, "reinstall torch"),
        "toolchain": _attempt(_toolchain, "correct the variable"),
        "cache": _attempt(_cache, "set NEVE_CACHE_DIR to a folder of your own"),
        "bundles": _attempt(_bundles, "copy or build the bundle again, or correct the variable"),
    }
    if as_json:
        click.echo(json.dumps({name: asdict(finding) for name, finding in findings.items()}, indent=1))
    else:
        for name, finding in findings.items():
            text = finding.detail + f"\nFix: {finding.fix}" * bool(finding.fix)
            click.echo(f"{name:10} {finding.status:8} " + text.replace("\n", "\n" + " " * 20))
    if any(finding.status == "problem" for finding in findings.values()):
        raise SystemExit(1)
