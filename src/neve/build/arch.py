"""GPU architectures, and lists of them in the spellings that torch, nvcc, CMake and nixpkgs use."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

from neve.build.errors import UnsupportedError
from neve.build.tiers import HOPPER_TIER, PORTABLE_TIER, TURING_TIER, Tier, tier_of
from neve.build.tiers import Capability as Capability

OLDEST, AMPERE, HOPPER = TURING_TIER.first, PORTABLE_TIER.first, HOPPER_TIER.first
FIRST_WITH_FP8: Capability = (8, 9)

_ENTRY = re.compile(
    r"(?P<kind>sm_?|compute_)?(?P<major>[1-9][0-9]?)\.?(?P<minor>[0-9])(?P<suffix>[af]?)(?P<form>\+ptx|-real|-virtual)?"
)
_NAMES = {
    "maxwell": "5.0 5.2",
    "pascal": "6.0 6.1",
    "volta": "7.0",
    "turing": "7.5",
    "ampere": "8.0 8.6",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 12.0",
}


@dataclass(frozen=True, order=True)
class Arch:
    capability: Capability
    suffix: str = ""
    ptx: bool = False
    """Whether the module also holds PTX, for the driver to compile on later GPUs."""

    def __str__(self) -> str:
        return "{}.{}".format(*self.capability) + self.suffix + "+PTX" * self.ptx

    @property
    def number(self) -> int:
        return 10 * self.capability[0] + self.capability[1]

    @property
    def code(self) -> str:
        return f"{self.number}{self.suffix}"

    def runs_on(self, gpu: Capability) -> bool:
        if self.suffix == "a":
            return gpu == self.capability
        return gpu >= self.capability and (gpu[0] == self.capability[0] or (self.ptx and not self.suffix))


@dataclass(frozen=True)
class Target:
    """What one module is compiled for: the code of `arch`, as machine code for `machine`.

    They differ under NEVE_TIER. A later GPU's code is then compiled with the machine's own instructions.
    """

    arch: Arch
    machine: Arch

    def __str__(self) -> str:
        name = f"sm_{self.machine.code}" + "+PTX" * self.arch.ptx
        if self.arch == self.machine:
            return name
        return f"{name} from compute_{self.arch.code}" if self.arch < self.machine else f"{name} as sm_{self.arch.code}"

    @property
    def tier(self) -> Tier:
        # PTX must run on any later GPU, and sm_90 without its suffix has no wgmma.
        is_generic = self.arch.ptx or (self.arch.capability == HOPPER and not self.arch.suffix)
        if is_generic and self.arch.capability >= AMPERE and self.arch.suffix != "a":
            return PORTABLE_TIER
        return tier_of(self.arch.capability)

    def serves(self, wanted: "Target") -> bool:
        """Whether a module for this target can stand in for one for `wanted`.

        The steps of a tier without wgmma learn their tiles from the module, so a portable one will do for them.
        """
        family = self.arch == self.machine and self.arch.runs_on(wanted.machine.capability)
        is_fallback = self.tier == PORTABLE_TIER and not wanted.tier.wgmma and wanted.arch == wanted.machine
        return self == wanted or (family and (self.tier == wanted.tier or is_fallback))

    @property
    def flags(self) -> tuple[str, ...]:
        instructions = min(self.arch, self.machine)
        virtual = f"compute_{instructions.code}"
        codes = [f"sm_{self.machine.code}", *[virtual] * self.arch.ptx]
        return (
            *(f"-gencode=arch={virtual},code={code}" for code in codes),
            f"-DNEVE_ARCH={instructions.number}",
            f"-DNEVE_HOPPER={int(self.tier == HOPPER_TIER)}",
        )


def parse_target(text: str) -> Target:
    """The inverse of `str(target)`. Any one architecture will do too."""
    if forced := re.fullmatch(r"sm_(\d+) (?:from compute_(75|80)|as sm_(100|120))", text):
        return Target(Arch(divmod(int(forced[2] or forced[3]), 10)), Arch(divmod(int(forced[1]), 10)))
    archs = parse_archs(text)
    if not archs or len({arch.capability for arch in archs}) > 1 or archs[0].capability < OLDEST:
        raise ValueError(f"{text!r} is not one target of {Arch(OLDEST)} or later, such as sm_90a")
    return Target(archs[0], archs[0])


def parse_archs(entries: str | Iterable[str]) -> tuple[Arch, ...]:
    """The architectures in a list such as "8.0;9.0a" or "sm_80, 8.6+PTX", sorted. "9.0" selects sm_90a."""
    text = entries if isinstance(entries, str) else " ".join(entries)
    archs = {arch for entry in re.findall(r"[^\s,;]+", text) for arch in _parse_entry(entry)}
    return tuple(sorted(arch for arch in archs if arch.ptx or replace(arch, ptx=True) not in archs))


def _parse_entry(entry: str) -> tuple[Arch, ...]:
    name, plus, form = entry.lower().partition("+")
    if name in _NAMES and plus + form in ("", "+ptx"):
        return parse_archs(_NAMES[name] + plus + form)
    match = _ENTRY.fullmatch(entry.lower())
    if not match:
        raise ValueError(f"{entry!r} is not a GPU architecture: write it like 8.0, 9.0a, sm_90a or 8.6+PTX")
    ptx = match["kind"] == "compute_" or match["form"] in ("+ptx", "-virtual")
    arch = Arch((int(match["major"]), int(match["minor"])), match["suffix"], ptx)
    if arch.capability == HOPPER and not arch.suffix:
        # sm_90a's PTX runs on no later GPU, so 9.0+PTX needs a portable module beside it.
        return (Arch(HOPPER, "a"), *[arch] * ptx)
    return (arch,)


def served_archs(entries: str | Iterable[str], origin: str) -> tuple[Arch, ...]:
    """The entries that neve serves. The rest get a warning, as such lists are often shared with other software."""
    try:
        archs = parse_archs(entries)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None
    served = tuple(arch for arch in archs if arch.capability >= OLDEST)
    if too_old := ", ".join(str(arch) for arch in archs if arch not in served):
        problem = f"{origin} lists {too_old}, but neve needs compute capability {Arch(OLDEST)} or later"
        if not served:
            raise UnsupportedError(problem)
        warnings.warn(problem, stacklevel=2)
    return served
