"""What the choice of a launch knows of a GPU. Needs no framework."""

from typing import NamedTuple

from neve.build.arch import Capability, Target
from neve.build.target import choose_target
from neve.build.tiers import Tier


class Gpu(NamedTuple):
    target_name: str
    """What its kernels are compiled for, as `parse_target` reads it. A name is much faster to hash than a `Target`."""
    tier: Tier
    sm_count: int


def describe_gpu(capability: Capability, sm_count: int) -> Gpu:
    """The environment's `NEVE_TIER` and `NEVE_ARCHS` have their say."""
    return gpu_for(choose_target(capability), sm_count)


def gpu_for(target: Target, sm_count: int) -> Gpu:
    return Gpu(str(target), target.tier, sm_count)
