"""Rewrites the tables of the performance pages, and the chart, from benchmarks/results. The prose stays as it is."""

import math
import re
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from neve.bench.cases import SUITES
from neve.bench.results import Results

FAMILIES = ("attention", "recurrent", "rows", "sampling", "products", "experts", "models", "portable")
"""The pages in docs/performance. A suite's table goes under the heading that has its name."""
LOST_BELOW = 0.97

WIN, LOSS, RULE = "#1b6ca8", "#d1495b", "#bbb"
ROW, PLOT, TOP = 18, 560, 44
TICKS = (0.25, 0.5, 0.7, 1, 1.5, 2, 4, 8)
SECTION = re.compile(r"^(#+ (\S+)\n)((?:(?!#).*\n)*)", re.MULTILINE)
GENERATED = re.compile(r"^\n(\|.*\n|On an .*:\n|Geometric mean .*\n|Times of .* are missing, .*\n)+", re.MULTILINE)


class Shown(NamedTuple):
    family: str
    suite: str
    results: Results

    @property
    def ratios(self) -> list[float]:
        return list(self.results.ratios(self.suite).values())


def chart(rows: Mapping[str, list[float]]) -> str:
    """A dot for each ratio, on a logarithmic axis, and a bar from 1 to each row's geometric mean."""
    left, height = 20 + 7 * max(map(len, rows)), TOP + ROW * len(rows) + 8

    def x(ratio: float) -> str:
        return f"{left + PLOT * math.log(min(ratio, TICKS[-1]) / TICKS[0]) / math.log(TICKS[-1] / TICKS[0]):.1f}"

    def shapes() -> Iterator[str]:
        yield '<rect width="100%" height="100%" fill="white"/>'
        yield '<text x="10" y="16" font-weight="bold">The fastest peer\'s time over neve\'s: a dot for each case</text>'
        for tick in TICKS:
            yield f'<path d="M{x(tick)} {TOP - 6}V{height - 8}" stroke="{"black" if tick == 1 else RULE}"/>'
            yield f'<text x="{x(tick)}" y="{TOP - 10}" text-anchor="middle">{tick:g}</text>'
        for i, (name, ratios) in enumerate(rows.items()):
            y, mean = TOP + ROW * i + ROW // 2, statistics.geometric_mean(ratios)
            yield f'<text x="{left - 10}" y="{y + 4}" text-anchor="end">{escape(name)}</text>'
            colour = WIN if mean >= 1 else LOSS
            yield f'<path d="M{x(1)} {y}H{x(mean)}" stroke="{colour}" stroke-width="12" opacity=".3"/>'
            yield from (f'<circle cx="{x(own)}" cy="{y}" r="3" fill="{WIN if own >= 1 else LOSS}"/>' for own in ratios)

    size = f'width="{left + PLOT + 20}" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes(), "</svg>\n"])


def summary(shown: Sequence[Shown]) -> str:
    def marked(ratio: float) -> str:
        return f"**{ratio:.2f}**" if round(ratio, 2) < 1 else f"{ratio:.2f}"

    lines = [
        ["Family", "Suite", "Against", "Geometric mean", "Worst case", "Cases lost"],
        ["---", "---", "---", "--:", "--:", "--:"],
    ]
    for before, own in zip([None, *shown], shown, strict=False):
        figures = ["", "", ""]
        if ratios := own.ratios:
            lost = f"{sum(ratio < LOST_BELOW for ratio in ratios)} of {len(ratios)}"
            figures = [marked(statistics.geometric_mean(ratios)), marked(min(ratios)), lost]
        family = "" if before and before.family == own.family else own.family.capitalize()
        link = f"[{own.suite}](performance/{own.family}.md#{own.suite})"
        lines.append([family, link, ", ".join(own.results.libraries(own.suite)), *figures])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def generate(root: Path) -> dict[Path, str]:
    # An H100's results come first, and are shown where there are several.
    saved = sorted(map(Results.read, sorted(root.glob("benchmarks/results/*.json"))), key=lambda x: "H100" not in x.gpu)
    pages: dict[Path, str] = {}
    shown: list[Shown] = []
    for family in FAMILIES:
        path = root / f"docs/performance/{family}.md"
        pages[path] = path.read_text(encoding="utf-8")
        for section in SECTION.finditer(pages[path]):
            heading, suite, text = section.groups()
            if suite not in SUITES:
                continue
            if not (results := next((own for own in saved if own.times(suite)), None)):
                sys.exit(f"there are no results for {suite}: run `neve bench {suite}`")
            table = f"On an {results.gpu}:\n\n{results.table(suite)}"
            pages[path] = pages[path].replace(section[0], f"{heading}\n{table}\n{GENERATED.sub('', text)}")
            shown.append(Shown(family, suite, results))
    if homeless := SUITES.keys() - {own.suite for own in shown}:
        sys.exit(f"a page in docs/performance needs a heading for each of {', '.join(sorted(homeless))}")

    front = root / "docs/performance.md"
    pages[front] = re.sub(r"(^\|.*\n)+", summary(shown), front.read_text(encoding="utf-8"), count=1, flags=re.MULTILINE)
    pages[root / "docs/performance/ratios.svg"] = chart({own.suite: own.ratios for own in shown if own.ratios})
    return pages


if __name__ == "__main__":
    for path, text in generate(Path(__file__).parents[1]).items():
        path.write_text(text, encoding="utf-8")
