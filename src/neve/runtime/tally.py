"""Counts the calls that a program and its children make, for `neve run`. Needs no framework.

Each process has a mapped file in one folder, so its count is there even after it has been killed.
"""

import contextlib
import functools
import mmap
import os
import sys
import tempfile
from pathlib import Path

FOLDER_VARIABLE = "NEVE_TALLY_DIR"
_BYTES = 8


def is_counting() -> bool:
    return bool(os.environ.get(FOLDER_VARIABLE))


def count_call() -> None:
    _counter(os.getpid())[0] += 1


def total(folder: Path) -> int:
    return sum(int.from_bytes(file.read_bytes(), sys.byteorder) for file in folder.iterdir())


@functools.cache
def _counter(process: int) -> memoryview:
    # A process may outlive `neve run` and its folder, or run as another user. It must work all the same.
    folder = os.environ.get(FOLDER_VARIABLE)
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.truncate(_BYTES)
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("Q")
    return memoryview(bytearray(_BYTES)).cast("Q")
