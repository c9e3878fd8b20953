"""The tiers: groups of GPUs that run the same code, described by the features that the kernels ask for."""

from typing import NamedTuple

Capability = tuple[int, int]


class Tier(NamedTuple):
    name: str
    first: Capability
    """The oldest GPU that it is for."""
    shared_bytes: int
    """The most shared memory that a block may have."""
    tma: bool = False
    clusters: bool = False
    multicast: bool = False
    """Whether one TMA copy can fill several blocks of a cluster, at full speed."""
    moves_registers: bool = False
    """Whether producer warps can hand their registers to consumer warps (setmaxnreg)."""
    wgmma: bool = False
    """Whether the tensor cores take wgmma. Otherwise the kernels use mma.sync."""

    @property
    def defines(self) -> tuple[str, ...]:
        """What `neve/tier.cuh` is told."""
        return tuple(f"-DNEVE_{name.upper()}={value}" for name, value in self._features.items())

    def can_run(self, other: "Tier") -> bool:
        """Whether its GPUs have all that the other's code needs."""
        return all(getattr(self, name) >= value for name, value in other._features.items())

    @property
    def _features(self) -> dict[str, int]:
        return {name: int(value) for name, value in self._asdict().items() if isinstance(value, int)}


TURING_TIER = Tier("turing", (7, 5), 64 << 10)
PORTABLE_TIER = Tier("portable", (8, 0), 99 << 10)
HOPPER_TIER = Tier(
    "hopper", (9, 0), 227 << 10, tma=True, clusters=True, multicast=True, moves_registers=True, wgmma=True
)
BLACKWELL_TIER = Tier("blackwell", (10, 0), 227 << 10, tma=True, clusters=True)
BLACKWELL_RTX_TIER = Tier("blackwell-rtx", (12, 0), 99 << 10, tma=True, clusters=True)
TIERS = {tier.name: tier for tier in (TURING_TIER, PORTABLE_TIER, HOPPER_TIER, BLACKWELL_TIER, BLACKWELL_RTX_TIER)}

_BY_MAJOR = {7: TURING_TIER, 9: HOPPER_TIER, 10: BLACKWELL_TIER, 11: BLACKWELL_TIER, 12: BLACKWELL_RTX_TIER}


def tier_of(gpu: Capability) -> Tier:
    return _BY_MAJOR.get(gpu[0], PORTABLE_TIER)
