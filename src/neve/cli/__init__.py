"""The `neve` command. Commands import torch only if they need it."""

import click

from neve.build.commands import Commands, build, verify
from neve.build.version import __version__
from neve.cli.bench import bench
from neve.cli.cache import cache
from neve.cli.check import check
from neve.cli.demo import demo
from neve.cli.doctor import doctor
from neve.cli.generate import generate
from neve.cli.listing import list_kernels
from neve.cli.run import run


@click.group(cls=Commands, commands=[bench, build, cache, check, demo, doctor, generate, list_kernels, run, verify])
@click.version_option(__version__, prog_name="neve")
def main() -> None:
    """GPU kernels for LLM and diffusion inference."""
