"""`neve run`"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from neve.compat import install
from neve.runtime import tally

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_PR_SET_PDEATHSIG = 1


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--recurrent", is_flag=True, help="Also stand in for fla, causal-conv1d and mamba-ssm, without gradients."
)
@click.argument("command", metavar="[--] COMMAND [ARGUMENT]...", nargs=-1, required=True)
def run(command: tuple[str, ...], recurrent: bool) -> None:
    """Run a program in which importing FlashInfer, sgl-kernel, flash-attn, DeepGEMM or ltx-kernels gives neve."""
    install(recurrent=recurrent)
    with tempfile.TemporaryDirectory(prefix="neve-run-", ignore_cleanup_errors=True) as folder:
        os.environ[tally.FOLDER_VARIABLE] = folder
        status = _supervise(command)
        calls = tally.total(Path(folder))
    if calls:
        click.echo(f"neve: calls that reached neve, not counting replays of CUDA graphs: {calls:,}", err=True)
    else:
        click.echo(f"neve: warning: no call reached neve, so {command[0]} ran without it", err=True)
    if status < 0:
        _die_of(-status)
    sys.exit(status)


def _supervise(command: tuple[str, ...]) -> int:
    """Runs the command as if it had taken this process's place: it gets our signals, and does not outlive us."""
    inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})

    def prepare_child() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, inherited_mask)

    try:
        child = subprocess.Popen(command, close_fds=False, preexec_fn=prepare_child)
    except OSError as error:
        raise click.ClickException(f"cannot run {command[0]}: {error.strerror}") from error
    while child.poll() is None:
        received = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        # A positive code means that the terminal sent it, to the child too.
        if received.si_signo != signal.SIGCHLD and received.si_code <= 0:
            child.send_signal(received.si_signo)
    return child.returncode


def _die_of(number: int) -> None:
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    sys.exit(128 + number)  # A container's first process cannot be ended that way.
