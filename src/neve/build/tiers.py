"""The tiers: groups of GPUs that run the same code, described by the features that the kernels ask for."""

from typing import NamedTuple


class Tier(NamedTuple):
    name: str
    archs: tuple[str, ...]
    """The architectures that it is for, as in "90a". The last tier takes all the others."""
    shared_bytes: int
    """The most shared memory that a block may have."""
    tma: bool
    clusters: bool
    moves_registers: bool
    """Whether producer warps can hand their registers to consumer warps (setmaxnreg)."""
    wgmma: bool
    """Whether the tensor cores take wgmma. Otherwise the kernels use mma.sync."""

    @property
    def defines(self) -> tuple[str, ...]:
        """What `neve/tier.cuh` is told."""
        features = {name: value for name, value in self._asdict().items() if isinstance(value, int)}
        return tuple(f"-DNEVE_{name.upper()}={int(value)}" for name, value in features.items())


HOPPER_TIER = Tier("hopper", ("90a",), 227 << 10, tma=True, clusters=True, moves_registers=True, wgmma=True)
PORTABLE_TIER = Tier("portable", (), 99 << 10, tma=False, clusters=False, moves_registers=False, wgmma=False)
TIERS = {tier.name: tier for tier in (HOPPER_TIER, PORTABLE_TIER)}


def tier_of(arch_code: str) -> Tier:
    return next((tier for tier in TIERS.values() if arch_code in tier.archs), PORTABLE_TIER)
