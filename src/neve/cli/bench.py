"""`neve bench`"""

import importlib.metadata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from neve.bench.cases import PORTABLE_SUITES, SUITES, SUSTAINED_SUITES, Case
from neve.bench.results import Results, file_name
from neve.build.target import choose_target
from neve.build.tiers import PORTABLE_TIER
from neve.build.version import __version__


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option(
    "--out",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="benchmarks/results",
    show_default=True,
    help="The folder of results, with a file for each GPU.",
)
@click.option("--peers/--no-peers", default=True, help="Also time the peers that are installed.")
@click.option("--saved", is_flag=True, help="Print the saved results and measure nothing.")
def bench(suites: tuple[str, ...], folder: Path, peers: bool, saved: bool) -> None:
    """Time neve beside its peers. With no suite named, all run."""
    suites = tuple(dict.fromkeys(suites or SUITES))
    if not saved:
        _run(suites, folder, peers)
        return
    cards = map(Results.read, sorted(folder.glob("*.json")))
    if not (tables := [(results, suite) for results in cards for suite in suites if results.times(suite)]):
        raise click.ClickException(f"there are no results in {folder} for these suites")
    for results, suite in tables:
        _show(results, suite)


def _show(results: Results, suite: str) -> None:
    click.echo(f"\n{suite} on {results.gpu}\n\n{results.table(suite)}")


def _run(suites: tuple[str, ...], folder: Path, with_peers: bool) -> None:
    import torch
    from rich.console import Console
    from rich.progress import Progress

    from neve.bench import diffusion, engines, generation, peers
    from neve.bench.measure import measure
    from neve.bench.timing import read_bandwidth

    if not torch.cuda.is_available():
        raise click.ClickException("benchmarks need a CUDA GPU, and torch sees none; --saved prints earlier results")
    gpu = torch.cuda.get_device_name()
    path = folder / file_name(gpu)
    folder.mkdir(parents=True, exist_ok=True)
    results = Results.read(path) if path.exists() else Results(gpu)
    packages = peers.installed_versions() if with_peers else {}
    is_portable = choose_target(torch.cuda.get_device_capability()).tier == PORTABLE_TIER
    results.versions |= {"neve": __version__, **packages, "torch": torch.__version__}
    results.versions["cuda"] = str(torch.version.cuda)

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(f"{gpu} reads at {read_bandwidth():.0f} GB/s. Peers: {', '.join(packages) or 'none'}.")

    def report_left_out(peer: str, reason: str) -> None:
        console.print(f"  without {peer}: {reason}")

    def time_kernels(suite: str) -> Iterator[tuple[Case, dict[str, float]]]:
        known = peers.PORTABLE_PEERS if suite in PORTABLE_SUITES else peers.PEERS
        adapters = {name: peer for name, peer in known.items() if peer.distribution in (None, *packages)}
        with Progress(console=console, transient=True) as progress:
            for case in progress.track(SUITES[suite], description=suite):
                console.print(f"{suite}: {case.name}")
                try:
                    yield case, measure(case, adapters, report_left_out, sustained=suite in SUSTAINED_SUITES)
                except torch.OutOfMemoryError:
                    console.print("  left out: it does not fit in this GPU's memory")

    for suite in suites:
        whole: Any = {"engines": engines, "transformers": generation, "diffusion": diffusion}.get(suite)
        if whole and (obstacle := whole.obstacle()):
            console.print(f"{suite}: left out, as {obstacle}")
            continue
        if suite in PORTABLE_SUITES and not is_portable:
            console.print(f"{suite}: left out, as it needs NEVE_TIER=portable on this GPU")
            continue
        measured = whole.measure(with_stock=with_peers) if whole else time_kernels(suite)
        if package := {"transformers": "transformers", "diffusion": "diffusers"}.get(suite):
            results.versions[package] = importlib.metadata.version(package)
        results.replace_suite(suite, {case.name: times for case, times in measured})
        _show(results, suite)
        results.write(path)
    console.print(f"\nSaved in {path}")
