"""Chooses the target for a GPU, or for a machine that has none."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from neve.build.arch import HOPPER, OLDEST, Arch, Capability, Target, parse_archs, served_archs
from neve.build.packaged import packaged
from neve.errors import UnsupportedError

_NIXOS_DRIVER = Path("/run/opengl-driver/lib/libcuda.so.1")
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def current_gpu() -> Capability | None:
    """The capability of this thread's GPU, or of the first; asked of the driver, so that no framework is needed."""
    try:
        driver = ctypes.CDLL(str(_NIXOS_DRIVER) if _NIXOS_DRIVER.exists() else _NIXOS_DRIVER.name)
    except OSError:
        return None
    device, major, minor = ctypes.c_int(0), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) != 0:
        return None
    context = ctypes.c_void_p()
    if driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and context:
        driver.cuCtxGetDevice(ctypes.byref(device))
    for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        if driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device) != 0:
            return None
    return major.value, minor.value


def requested_tier() -> str | None:
    value = os.environ.get("NEVE_TIER", "")
    tier = value.strip().lower()
    if tier not in ("", "portable", "hopper"):
        raise ValueError(f"NEVE_TIER is {value!r}: it must be portable, hopper or unset")
    return tier or None


def choose_target(gpu: Capability | None, allowed: Sequence[Arch] | None = None) -> Target:
    """The newest target that runs on `gpu`, among those of the environment. `allowed` is a kernel's own list."""
    if gpu is not None and gpu < OLDEST:
        raise UnsupportedError(f"this GPU has compute capability {Arch(gpu)}; neve needs {Arch(OLDEST)} or later")
    origin, archs = _listed_archs(gpu)
    if gpu is not None and not (archs := [arch for arch in archs if arch.runs_on(gpu)]):
        raise UnsupportedError(f"{origin} has no entry that runs on this GPU: add {Arch(gpu)} to it, or unset it")
    if allowed is not None:
        archs = [own for own in allowed if any(own.runs_on(gpu or arch.capability) for arch in archs)]
        if not archs:
            raise UnsupportedError(f"the kernel is for {', '.join(map(str, allowed))} only, which {origin} is not")

    tier, newest = requested_tier(), max(archs)
    if tier == "portable":
        portable = [arch for arch in archs if arch.suffix != "a"] if allowed else [Arch(OLDEST)]
        if not portable:
            raise UnsupportedError(f"NEVE_TIER is portable, but the kernel is for {newest} only")
        return Target(min(portable), Arch(gpu or newest.capability))
    if tier == "hopper":
        newest = Arch(HOPPER, "a")
        if newest not in archs:
            raise UnsupportedError(f"NEVE_TIER is hopper, which needs {newest}, but {origin} does not offer it")
    return Target(newest, newest)


def _listed_archs(gpu: Capability | None) -> tuple[str, Sequence[Arch]]:
    if archs := served_archs(os.environ.get("NEVE_ARCHS", ""), "NEVE_ARCHS"):
        return "NEVE_ARCHS", archs
    if gpu is not None:
        return f"this GPU ({Arch(gpu)})", parse_archs(str(Arch(gpu)))
    # Images set this for other software, so it counts only where there is no GPU to ask.
    if archs := served_archs(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), "TORCH_CUDA_ARCH_LIST"):
        return "TORCH_CUDA_ARCH_LIST", archs
    origin = "the default list of architectures"
    return origin, served_archs(packaged("archs"), origin)
