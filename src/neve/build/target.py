"""Chooses the target for a GPU, or for a machine that has none."""

import os
from collections.abc import Sequence

from neve.build.arch import HOPPER, OLDEST, Arch, Capability, Target, parse_archs, served_archs
from neve.build.errors import UnsupportedError
from neve.build.packaged import packaged
from neve.build.tiers import HOPPER_TIER, TIERS, Tier, tier_of

_PINNED = "the default list of architectures"


def requested_tier() -> Tier | None:
    value = os.environ.get("NEVE_TIER", "")
    tier = value.strip().lower()
    if tier and tier not in TIERS:
        raise ValueError(f"NEVE_TIER is {value!r}: it must be {', '.join(TIERS)} or unset")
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
    # With nothing to go by, a kernel is compiled for the GPU that neve is tuned on.
    tuned = [arch for arch in archs if arch.capability == HOPPER and origin == _PINNED]
    return target_of(max(tuned or archs), allowed, gpu)


def target_of(arch: Arch, allowed: Sequence[Arch] | None = None, gpu: Capability | None = None) -> Target:
    """What is built for an architecture, given NEVE_TIER and a kernel's own list."""
    tier, machine = requested_tier(), gpu or arch.capability
    is_forced = tier is not None and tier != HOPPER_TIER
    if allowed is not None:
        usable = [
            candidate
            for candidate in allowed
            if candidate.runs_on(machine) and not (is_forced and candidate.suffix == "a")
        ]
        if not usable:
            reason = f", and NEVE_TIER is {tier.name}" if tier and is_forced else ""
            raise UnsupportedError(
                f"the kernel is for {', '.join(map(str, allowed))} only, not {Arch(machine)}{reason}"
            )
        arch = max(usable)
    if tier == HOPPER_TIER and Target(arch, arch).tier != tier:
        raise UnsupportedError(f"NEVE_TIER is hopper, which needs 9.0a, not {arch}")
    if not tier or not is_forced or allowed is not None:
        return Target(arch, arch)
    if not tier_of(machine).can_run(tier):
        raise UnsupportedError(f"NEVE_TIER is {tier.name}, whose kernels cannot run on {Arch(machine)}")
    is_own = tier.tma and tier_of(machine) == tier
    return Target(Arch(machine if is_own else tier.first), Arch(machine))


def default_archs(gpu: Capability | None = None) -> tuple[str, Sequence[Arch]]:
    """The list that the environment gives, and where it comes from."""
    if archs := served_archs(os.environ.get("NEVE_ARCHS", ""), "NEVE_ARCHS"):
        return "NEVE_ARCHS", archs
    if gpu is not None:
        return f"this GPU ({Arch(gpu)})", parse_archs(str(Arch(gpu)))
    # Images set this for other software, so it counts only where no GPU is being served.
    if archs := served_archs(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), "TORCH_CUDA_ARCH_LIST"):
        return "TORCH_CUDA_ARCH_LIST", archs
    return _PINNED, served_archs(packaged("archs"), _PINNED)
