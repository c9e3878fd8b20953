"""Chooses the target for a GPU, or for a machine that has none."""

import os
from collections.abc import Sequence

from neve.build.arch import OLDEST, Arch, Capability, Target, parse_archs, served_archs
from neve.build.errors import UnsupportedError
from neve.build.packaged import packaged
from neve.build.tiers import PORTABLE_TIER, TIERS, Tier


def requested_tier() -> Tier | None:
    value = os.environ.get("NEVE_TIER", "")
    tier = value.strip().lower()
    if tier and tier not in TIERS:
        raise ValueError(f"NEVE_TIER is {value!r}: it must be {', '.join(reversed(TIERS))} or unset")
    return TIERS.get(tier)


def choose_target(gpu: Capability | None, allowed: Sequence[Arch] | None = None) -> Target:
    """The newest target that runs on `gpu`, among those of the environment. `allowed` is a kernel's own list."""
    if gpu is not None and gpu < OLDEST:
        raise UnsupportedError(f"this GPU has compute capability {Arch(gpu)}; neve needs {Arch(OLDEST)} or later")
    origin, archs = default_archs(gpu)
    if gpu is not None and not (archs := [arch for arch in archs if arch.runs_on(gpu)]):
        raise UnsupportedError(f"{origin} has no entry that runs on this GPU: add {Arch(gpu)} to it, or unset it")
    if allowed is not None:
        archs = [arch for arch in archs if any(candidate.runs_on(arch.capability) for candidate in allowed)] or archs
    return target_of(max(archs), allowed, gpu)


def target_of(arch: Arch, allowed: Sequence[Arch] | None = None, gpu: Capability | None = None) -> Target:
    """What is built for an architecture, given NEVE_TIER and a kernel's own list."""
    tier, machine = requested_tier(), gpu or arch.capability
    if allowed is not None:
        usable = [
            candidate
            for candidate in allowed
            if candidate.runs_on(machine) and not (tier == PORTABLE_TIER and candidate.suffix == "a")
        ]
        if not usable:
            reason = ", and NEVE_TIER is portable" if tier == PORTABLE_TIER else ""
            raise UnsupportedError(
                f"the kernel is for {', '.join(map(str, allowed))} only, not {Arch(machine)}{reason}"
            )
        arch = max(usable)
    elif tier == PORTABLE_TIER:
        return Target(Arch(OLDEST), Arch(machine))
    if tier and tier.archs and arch.code not in tier.archs:
        needed = " or ".join(map(str, parse_archs(tier.archs)))
        raise UnsupportedError(f"NEVE_TIER is {tier.name}, which needs {needed}, not {arch}")
    return Target(arch, arch)


def default_archs(gpu: Capability | None = None) -> tuple[str, Sequence[Arch]]:
    """The list that the environment gives, and where it comes from."""
    if archs := served_archs(os.environ.get("NEVE_ARCHS", ""), "NEVE_ARCHS"):
        return "NEVE_ARCHS", archs
    if gpu is not None:
        return f"this GPU ({Arch(gpu)})", parse_archs(str(Arch(gpu)))
    # Images set this for other software, so it counts only where no GPU is being served.
    if archs := served_archs(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), "TORCH_CUDA_ARCH_LIST"):
        return "TORCH_CUDA_ARCH_LIST", archs
    origin = "the default list of architectures"
    return origin, served_archs(packaged("archs"), origin)
