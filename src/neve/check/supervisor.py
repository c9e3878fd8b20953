"""Has a worker run the cases, and starts another whenever one faults or hangs. Needs no torch."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from neve.check.messages import Case, Compiled, Message, Outcome, Started

Work = Callable[[Sequence[Case], Callable[[Message], None]], None]

_PATIENCE_SECONDS = 300


def supervise(work: Work, cases: Sequence[Case], patience: float = _PATIENCE_SECONDS) -> Iterator[Compiled | Outcome]:
    """Yields an outcome for each case. `patience` is the longest silence, which must allow for a compile."""
    left = list(cases)
    while left:
        for message in _watch(work, left[:], patience):
            if isinstance(message, Outcome):
                left.remove(message.case)
            yield message


def _watch(work: Work, cases: list[Case], patience: float) -> Iterator[Compiled | Outcome]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    messages, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(work, cases, sender), daemon=True)
    worker.start()
    sender.close()
    suspect: Case | None = cases[0]
    try:
        while messages.poll(patience):
            if isinstance(message := messages.recv(), Started):
                suspect = message.case
            else:
                suspect = None if isinstance(message, Outcome) else suspect
                yield message
        reason = f"it did not finish within {patience:g} s"
    except EOFError:
        worker.join(patience)
        reason = f"its process ended with status {worker.exitcode}"
    finally:
        worker.kill()
        worker.join()
        messages.close()
    if suspect:
        yield Outcome(suspect, "failed", reason)


def _work(work: Work, cases: Sequence[Case], sender: Connection) -> None:
    work(cases, sender.send)
