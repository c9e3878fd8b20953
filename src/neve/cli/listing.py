"""`neve list`"""

import collections
from pathlib import Path

import click

from neve.build import selection
from neve.build.arch import OLDEST, Arch
from neve.build.bundle import Prebuilt, all_prebuilt
from neve.build.commands import kernels_option
from neve.build.kernel import Kernel


@click.command("list")
@click.option("--variants", "each_variant", is_flag=True, help="A line for each variant.")
@kernels_option
def list_kernels(each_variant: bool, files: tuple[Path, ...]) -> None:
    """The operators' kernels: their variants and targets, and what is prebuilt."""
    prebuilt: dict[str, list[Prebuilt]] = collections.defaultdict(list)
    for built in all_prebuilt():
        prebuilt[built.entry.variant].append(built)
    targets: dict[Kernel, dict[str, set[str]]] = collections.defaultdict(dict)
    for kernel, variant in selection.read_kernels(files or selection.own_kernel_files()):
        targets[kernel][kernel.label(variant)] = {
            built.entry.target + " (stale)" * bool(built.staleness(kernel.recipe(variant, built.target)))
            for built in prebuilt[kernel.label(variant)]
        }

    for kernel, variants in targets.items():
        archs = ", ".join(map(str, kernel.archs)) if kernel.archs else f"{Arch(OLDEST)} and later"
        counts = collections.Counter(target for built_for in variants.values() for target in built_for)
        summary = ", ".join(f"{count} for {target}" for target, count in sorted(counts.items()))
        click.echo(f"{kernel.name}: {len(variants)} variants, for {archs}; prebuilt: {summary or 'none'}")
        for name in kernel.variants[0]:
            click.echo(f"  {name}: {', '.join(dict.fromkeys(str(variant.get(name)) for variant in kernel.variants))}")
        for label, built_for in variants.items() if each_variant else ():
            click.echo(f"  {label}  {', '.join(sorted(built_for))}".rstrip())
