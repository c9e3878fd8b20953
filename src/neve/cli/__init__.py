"""The `neve` command. Commands import torch only when they run."""

from typing import Any

import click

from neve import __version__
from neve.cli.bench import bench
from neve.cli.demo import demo
from neve.errors import BuildError, UnsupportedError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (BuildError, UnsupportedError, ValueError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, commands=[bench, demo])
@click.version_option(__version__, prog_name="neve")
def main() -> None:
    """GPU kernels for LLM and diffusion inference."""
