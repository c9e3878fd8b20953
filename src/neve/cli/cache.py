"""`neve cache`"""

import shutil
import time
from pathlib import Path

import click

from neve.build.cache import cache_dir, entries


def _describe(folders: list[Path]) -> str:
    size = sum(file.stat().st_size for folder in folders for file in folder.iterdir())
    return f"{size / 1e6:.1f} MB in {len(folders)} entries"


@click.group()
def cache() -> None:
    """The cache of compiled kernels."""


@cache.command()
def path() -> None:
    """Print its folder."""
    click.echo(cache_dir())


@cache.command()
def size() -> None:
    """Print how much it holds."""
    click.echo(_describe(entries()))


@cache.command()
@click.option("--days", type=click.IntRange(min=0), default=30, show_default=True, help="0 removes everything.")
def prune(days: int) -> None:
    """Remove the modules that have not been used for so many days."""
    unused = [entry for entry in entries() if entry.stat().st_mtime <= time.time() - days * 86400]
    removed = _describe(unused)
    for entry in unused:
        shutil.rmtree(entry)
    click.echo(f"Removed {removed}")
