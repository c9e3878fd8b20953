"""What the choice of a launch knows of a GPU. Needs no framework."""

from typing import NamedTuple

from neve.build.arch import Target


class Card(NamedTuple):
    sm_count: int
    hopper: bool
    multiplies_fp8: bool


def describe_card(target: Target, sm_count: int) -> Card:
    return Card(sm_count, target.tier == "hopper", target.arch.capability >= (8, 9))
