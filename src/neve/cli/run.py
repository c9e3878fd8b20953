"""`neve run`"""

import os
import signal

import click

from neve.compat import install


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="[--] COMMAND [ARGUMENT]...", nargs=-1, required=True)
def run(command: tuple[str, ...]) -> None:
    """Run a program in which importing FlashInfer, sgl-kernel, flash-attn, DeepGEMM or ltx-kernels gives neve."""
    install()
    # Python ignores these for itself, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise click.ClickException(f"cannot run {command[0]}: {error.strerror}") from error
