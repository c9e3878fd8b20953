"""The results of one GPU: their file, and their tables. Needs no torch."""

import json
import re
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from neve.bench.attention_cases import AttentionCase
from neve.bench.cases import RIVALS, SUITES
from neve.bench.diffusion_cases import DiffusionCase
from neve.bench.engine_cases import EngineCase
from neve.bench.gemm_cases import GemmCase
from neve.bench.moe_cases import MoeCase
from neve.build.cache import write_atomically

# The other two show what a precision costs, and are no part of a ratio.
_NO_PEERS = ("neve", "neve-exact", "neve-16-bit")


@dataclass(frozen=True)
class Row:
    suite: str
    case: str
    impl: str
    us: float


@dataclass
class Results:
    gpu: str
    versions: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            return cls(saved["gpu"], dict(saved["versions"]), [Row(**row) for row in saved["rows"]])
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} is not a file of results ({error!r}): mend it or move it away") from None

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self), indent=1).encode() + b"\n")

    def replace_suite(self, suite: str, times: Mapping[str, Mapping[str, float]]) -> None:
        """`times` holds microseconds by case, then by implementation."""
        new = [Row(suite, case, impl, round(us, 2)) for case, impls in times.items() for impl, us in impls.items()]
        self.rows = [row for row in self.rows if row.suite != suite] + new

    def times(self, suite: str) -> dict[str, dict[str, float]]:
        times: dict[str, dict[str, float]] = {}
        for row in self.rows:
            if row.suite == suite:
                times.setdefault(row.case, {})[row.impl] = row.us
        return times

    def ratios(self, suite: str) -> dict[str, float]:
        """The fastest peer's time over neve's, for each case that a peer serves."""
        return {
            case: min(peers) / impls["neve"]
            for case, impls in self.times(suite).items()
            if (peers := [us for impl, us in impls.items() if impl not in _NO_PEERS])
        }

    def libraries(self, suite: str) -> list[str]:
        """Those that count in the suite's ratios. A peer's name starts with its library's, unless that is neve."""
        peers = {impl for impls in self.times(suite).values() for impl in impls}.difference(_NO_PEERS)
        return sorted({peer if peer.startswith("neve") else peer.partition("-")[0] for peer in peers})

    def missing_rivals(self, suite: str) -> list[str]:
        """Those that were timed on none of the suite's cases, or all if a case has none of them."""
        rivals = set(named := RIVALS.get(suite, ()))
        timed = [rivals & {impl.partition("-")[0] for impl in impls} for impls in self.times(suite).values()]
        return [rival for rival in named if not all(timed) or not any(rival in of_case for of_case in timed)]

    def table(self, suite: str) -> str:
        """Returns the suite's table in Markdown."""
        times, ratios, cases = self.times(suite), self.ratios(suite), SUITES.get(suite, ())
        products: list[AttentionCase | GemmCase | MoeCase] = [
            case for case in cases if isinstance(case, AttentionCase) and case.kind in ("dense", "paged", "backward")
        ]
        if suite == "grouped-fp8" or any(isinstance(case, GemmCase) and case.tokens >= 128 for case in cases):
            products = [case for case in cases if isinstance(case, GemmCase | MoeCase)]
        if products:
            unit, sizes = "TFLOP/s", {case.name: case.flops / 1e6 for case in products}
        elif loads := [case for case in cases if isinstance(case, EngineCase)]:
            unit, sizes = "New tokens/s", {case.name: case.requests * case.new_tokens * 1e6 for case in loads}
        elif blocks := [case for case in cases if isinstance(case, DiffusionCase)]:
            unit, sizes = "Tokens/ms", {case.name: case.tokens * 1e3 for case in blocks}
        else:
            kernels = [case for case in cases if not isinstance(case, EngineCase | DiffusionCase)]
            unit, sizes = "GB/s", {case.name: case.bytes / 1e3 for case in kernels}
        peers = sorted({impl for impls in times.values() for impl in impls} - {"neve"})
        lines = [["Case", "neve, µs", unit, *peers, "Ratio"], ["---", *["--:"] * (len(peers) + 3)]]
        for case, impls in times.items():
            ours = impls["neve"]
            lines.append(
                [
                    case,
                    f"{ours:.1f}",
                    f"{sizes[case] / ours:.0f}" if case in sizes else "",
                    *(f"{impls[peer]:.1f}" if peer in impls else "" for peer in peers),
                    f"{ratios[case]:.2f}" if case in ratios else "",
                ]
            )
        text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        if found := list(ratios.values()):
            text += f"\n\nGeometric mean {statistics.geometric_mean(found):.3f}, worst case {min(found):.3f}."
        if missing := self.missing_rivals(suite):
            text += f"\n\nTimes of {' and '.join(missing)} are missing, so the best rival may be faster."
        return text


def file_name(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-") + ".json"
