"""How many compilers may run at once."""

import contextlib
import os
from pathlib import Path

BYTES_PER_JOB = 2 << 30
PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def job_limit() -> int:
    """Finds how many compilers neve runs at once.

    Returns:
        The most that the cores, the memory and `MAX_JOBS` allow.

    Raises:
        ValueError: if `MAX_JOBS` is not a positive whole number.
    """
    limits = [len(os.sched_getaffinity(0)), max(1, _memory_bytes() // BYTES_PER_JOB)]
    if jobs := os.environ.get("MAX_JOBS", "").strip():
        if not (jobs.isdecimal() and int(jobs) > 0):
            raise ValueError(f"MAX_JOBS is {jobs!r}: it must be a positive whole number")
        limits.append(int(jobs))
    return min(limits)


def _memory_bytes() -> int:
    """The host's, or less where this process's cgroup, or one above it, has a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int((CGROUPS / controllers / folder.relative_to("/") / name).read_text()))
    return min(limits)
