"""`neve check`"""

import collections
import fnmatch
import json
from collections.abc import Mapping, Sequence

import click

from neve.build.arch import Arch
from neve.build.driver import driver_version
from neve.build.target import choose_target
from neve.build.version import __version__
from neve.check.messages import Case, Compiled, Outcome
from neve.check.supervisor import supervise

_DTYPES = ("bfloat16", "float16")
_STYLES = {"passed": "green", "refused": "yellow", "failed": "bold red"}


@click.command()
@click.option("--only", "globs", metavar="GLOB", multiple=True, help="Only the operators or samples that match.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(globs: tuple[str, ...], as_json: bool) -> None:
    """Run every operator on this GPU against its reference. Exits with 1 if one fails."""
    cases = [Case(name, dtype) for name in _matching(globs) for dtype in _DTYPES]
    machine = _describe_machine()
    found = _run(cases)
    outcomes = [found[case] for case in cases]
    if as_json:
        results = [{**case._asdict(), "status": status, "reason": reason} for case, status, reason in outcomes]
        click.echo(json.dumps({"version": 1, **machine, "results": results}, indent=2))
    else:
        _print_table(machine, outcomes)
    if any(outcome.status == "failed" for outcome in outcomes):
        raise SystemExit(1)


def _matching(globs: Sequence[str]) -> list[str]:
    from neve.check.samples import CHECKED_SAMPLES

    kept: set[str] = set()
    for glob in globs or ("*",):
        names = (name for name, sample in CHECKED_SAMPLES.items() if fnmatch.filter((name, sample.operator), glob))
        if not (hits := set(names)):
            operators = ", ".join(sorted({sample.operator for sample in CHECKED_SAMPLES.values()}))
            raise click.UsageError(f"no sample matches {glob!r}. The operators are {operators}")
        kept |= hits
    return sorted(kept)


def _describe_machine() -> dict[str, str]:
    import torch

    if not torch.cuda.is_available():
        raise click.ClickException("there is no GPU that torch can use, and so nothing to check: see `neve doctor`")
    target = choose_target(capability := torch.cuda.get_device_capability())
    return {
        "gpu": torch.cuda.get_device_name(),
        "capability": str(Arch(capability)),
        "driver": "CUDA {}.{}".format(*driver_version() or "??"),
        "tier": target.tier.name,
        "target": str(target),
        "torch": torch.__version__,
        "neve": __version__,
    }


def _run(cases: Sequence[Case]) -> dict[Case, Outcome]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from neve.check.worker import run_cases

    console, found = Console(stderr=True, markup=False, highlight=False), {}
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        compiling = progress.add_task("Compiling", visible=False)
        checking = progress.add_task("Checking", total=len(cases))
        for message in supervise(run_cases, cases):
            if isinstance(message, Compiled):
                progress.update(compiling, completed=message.done, total=message.needed, visible=True)
                continue
            found[message.case] = message
            progress.advance(checking)
            if not console.is_terminal:  # A log or a notebook shows no bar until the end.
                console.print(f"{len(found)}/{len(cases)} {', '.join(message.case)}: {message.status}")
    return found


def _print_table(machine: Mapping[str, str], outcomes: Sequence[Outcome]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    click.echo("{gpu} ({capability}), with a driver for {driver}".format_map(machine))
    click.echo("neve {neve} and torch {torch}; the tier {tier}, built for {target}\n".format_map(machine))
    table, rows = Table("Sample", *_DTYPES, box=None, pad_edge=False), collections.defaultdict(list)
    for case, status, _ in outcomes:
        rows[case.sample].append(Text(status, _STYLES[status]))
    for name, cells in rows.items():
        table.add_row(name, *cells)
    Console().print(table)
    for case, status, reason in sorted(outcomes, key=lambda outcome: outcome.status == "failed"):
        if status != "passed":
            click.echo(f"\n{', '.join(case)} {'was refused' if status == 'refused' else status}: {reason.strip()}")
    counts = collections.Counter[str](outcome.status for outcome in outcomes)
    click.echo("\n" + ", ".join(f"{counts[status]} {status}" for status in _STYLES))
