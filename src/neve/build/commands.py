"""`neve build` and `neve verify`. They are here so that Nix needs only this folder to build kernels."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from packaging.utils import canonicalize_name

from neve.build import bundler, selection
from neve.build.arch import served_archs
from neve.build.bundle import Prebuilt, bundles_in
from neve.build.errors import BuildError, UnsupportedError
from neve.build.manifest import MANIFEST, manifest_bytes, read_manifest
from neve.build.target import default_archs
from neve.build.wheel import write_wheel

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
kernels_option = click.option(
    "--kernels", "files", type=_FILE, multiple=True, help="A Python file that defines Kernels, in place of neve's own."
)


class Commands(click.Group):
    """Shows what the user can mend as a message, not a traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (BuildError, UnsupportedError, ValueError, OSError) as error:
            raise click.ClickException(str(error)) from error


@contextlib.contextmanager
def _progress(action: str, total: int) -> Iterator[bundler.OnDone]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        task = progress.add_task(action, total=total)

        def on_done(what: str) -> None:
            console.print(what)
            progress.advance(task)

        yield on_done


@click.command()
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The bundle's folder.")
@click.option(
    "--arch", "archs", metavar="LIST", multiple=True, help="[default: NEVE_ARCHS, TORCH_CUDA_ARCH_LIST, the pin]"
)
@click.option("--beside", metavar="LIST", default="", help="Leave out what bundles for these already serve.")
@click.option("--only", "globs", metavar="GLOB", multiple=True, help="Only the kernels or variants that match.")
@click.option("--from", "record", type=_FILE, help="Only the variants in this file, which NEVE_RECORD writes.")
@kernels_option
@click.option("--wheel", is_flag=True, help="Write a wheel into the folder instead.")
@click.option("--name", help="The wheel's name.  [default: neve-kernels]")
@click.option("--revision", default="", metavar="TEXT", help="The sources' revision, to record in the manifest.")
@click.option("--samples", is_flag=True, hidden=True, envvar="NEVE_BUILD_SAMPLES")
def build(
    out: Path,
    archs: tuple[str, ...],
    beside: str,
    globs: tuple[str, ...],
    record: Path | None,
    files: tuple[Path, ...],
    wheel: bool,
    name: str | None,
    revision: str,
    samples: bool,
) -> None:
    """Build kernels ahead of time, with no GPU and no torch."""
    if name is not None and not wheel:
        raise click.UsageError("--name is the name of a wheel, so it needs --wheel")
    name = canonicalize_name(name or "neve-kernels", validate=True)
    bundler.check_writable(out)
    if not wheel:
        bundler.existing_entries(out)
    asked = served_archs(archs, "--arch")
    if archs and not asked:
        raise click.UsageError("--arch is empty")

    builtin = selection.own_kernel_files()
    choices = selection.read_kernels(
        [*builtin, *files] if record else files or builtin, samples=slice(1) if samples and not record else None
    )
    listed = selection.read_record(record, choices) if record else [(choice, None) for choice in choices]
    chosen = selection.matching([choice for choice, _ in listed], globs)
    # A recorded target stands unless --arch replaces it.
    recorded = [(choice, target) for choice, target in listed if target and not asked and choice in chosen]
    recipes = [kernel.recipe(variant, target) for (kernel, variant), target in recorded]
    if untargeted := [choice for choice, target in listed if (asked or not target) and choice in chosen]:
        wanted, others = asked or default_archs()[1], served_archs(beside, "--beside")
        recipes += selection.recipes_for(untargeted, wanted, lambda why: click.echo(why, err=True), others)
    if not (recipes := list(dict.fromkeys(recipes))):
        if beside:
            return click.echo("There is nothing to build that the other bundles lack")
        raise click.ClickException("there is nothing to build for these architectures")

    with _progress("Building", len(recipes)) as on_done:
        entries, contents = bundler.build_modules(recipes, on_done)
    entries = [dataclasses.replace(entry, revision=revision) for entry in entries]
    if wheel:
        out = write_wheel(out, name, {**contents, MANIFEST: manifest_bytes(entries)})
    else:
        bundler.write_bundle(out, entries, contents)
    click.echo(f"Modules built into {out}: {len(entries)}")


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rebuild", is_flag=True, help="Also compile each module again, and compare the bytes.")
@kernels_option
def verify(folder: Path, rebuild: bool, files: tuple[Path, ...]) -> None:
    """Check a bundle's digests, that it is current, and that it needs no torch, Python or stub driver."""
    choices = selection.read_kernels([*selection.own_kernel_files(), *files])
    known = {kernel.label(variant): (kernel, variant) for kernel, variant in choices}
    modules = [Prebuilt(bundle, entry) for bundle in bundles_in(folder) for entry in read_manifest(bundle)]
    if not modules:
        raise click.ClickException(f"{folder} holds no module")
    problems, current = [], []
    for built in modules:
        problems += bundler.problems_of(built)
        if built.entry.variant in known:
            kernel, variant = known[built.entry.variant]
            recipe = kernel.recipe(variant, built.target)
            if reason := built.staleness(recipe):
                problems.append(reason)
            else:
                current.append((recipe, built))
        elif rebuild:
            problems.append(f"{built.module} cannot be rebuilt without --kernels for {built.entry.variant:.200}")
    if rebuild and not problems:
        with _progress("Rebuilding", len(current)) as on_done:
            problems = bundler.differences(current, on_done)
    if problems:
        raise click.ClickException("\n".join(dict.fromkeys(problems)))
    unknown = f"; {len(modules) - len(current)} need --kernels to be checked against their sources"
    rebuilt = ", each identical to a new build" * rebuild
    click.echo(f"Modules verified in {folder}: {len(modules)}{rebuilt}{unknown * (len(current) < len(modules))}")
