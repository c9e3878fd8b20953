"""Rewrites the tables of docs/performance.md, and its charts, from benchmarks/results. The prose stays as it is."""

import math
import re
import statistics
import sys
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

from neve.bench.cases import RIVALS, SUITES
from neve.bench.results import Results

Ratios = Mapping[str, Mapping[str, float]]
"""By suite, then by case."""

WIN, LOSS, RULE = "#1b6ca8", "#d1495b", "#bbb"
ROW, PLOT, TOP = 18, 460, 44
GENERATED = re.compile(r"^\n(\|.*\n|On an .*:\n|Geometric mean .*\n|Times of .* are missing, .*\n)+", re.MULTILINE)


def chart(title: str, rows: Mapping[str, list[float]], ticks: list[float]) -> str:
    """A dot for each ratio, on a logarithmic axis, and a bar from 1 to each row's geometric mean."""
    left, height = 20 + 7 * max(map(len, rows)), TOP + ROW * len(rows) + 8

    def x(ratio: float) -> str:
        return f"{left + PLOT * math.log(min(ratio, ticks[-1]) / ticks[0]) / math.log(ticks[-1] / ticks[0]):.1f}"

    def shapes() -> Iterator[str]:
        yield '<rect width="100%" height="100%" fill="white"/>'
        yield f'<text x="10" y="16" font-weight="bold">{escape(title)}</text>'
        for tick in ticks:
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


def charts(ratios: Ratios) -> dict[str, str]:
    by_suite = {suite: list(cases.values()) for suite, cases in ratios.items()}
    losses = sorted((own, f"{suite}: {case}") for suite in ratios for case, own in ratios[suite].items() if own < 0.97)
    return {
        "suites.svg": chart(
            "The fastest peer's time over neve's: a dot for each case", by_suite, [0.5, 0.7, 1, 1.5, 2, 4, 8]
        ),
        "losses.svg": chart(
            "Every case that neve loses by more than 3%",
            {name: [own] for own, name in losses},
            [0.5, 0.6, 0.7, 0.8, 0.9, 1],
        ),
    }


def generate(root: Path) -> dict[Path, str]:
    saved = [Results.read(path) for path in sorted((root / "benchmarks/results").glob("*.json"))]
    page, ratios = (root / "docs/performance.md").read_text(encoding="utf-8"), {}
    for suite in SUITES:
        # An H100's, if there are several.
        found = sorted((own for own in saved if own.times(suite)), key=lambda own: "H100" not in own.gpu)
        section = re.search(rf"^### {suite}\n((?:(?!#).*\n)*)", page, re.MULTILINE)
        if not section:
            sys.exit(f"docs/performance.md needs a heading `### {suite}`")
        if not found:
            sys.exit(f"there are no results for {suite}: run `neve bench {suite}`")
        table = f"On an {found[0].gpu}:\n\n{found[0].table(suite)}"
        text = f"### {suite}\n\n{table}\n{GENERATED.sub('', section[1])}"
        page = page[: section.start()] + text + page[section.end() :]
        # The charts are of peers, and the floor is none.
        if (own := found[0].ratios(suite)) and RIVALS.get(suite) != ("floor",):
            ratios[suite] = own
    return {
        root / "docs/performance.md": page,
        **{root / "docs/charts" / name: own for name, own in charts(ratios).items()},
    }


if __name__ == "__main__":
    for path, text in generate(Path(__file__).parents[1]).items():
        path.write_text(text, encoding="utf-8")
