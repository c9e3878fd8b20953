import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

# Below pytest's own limit, which ends its process at once and would leave the engine running.
_SECONDS = 540


@pytest.fixture
def run_in(request, tmp_path):
    """Runs an engine's Python, perhaps under `neve run`, and returns what it printed."""

    def run(environment, *arguments, under_neve_run=False):
        python = Path(request.config.getoption("engines"), environment, "bin/python").absolute()
        command = [*([python, "-m", "neve", "run", "--"] if under_neve_run else []), python, *arguments]
        with (log := tmp_path / "log").open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        try:
            status = process.wait(_SECONDS)
        finally:
            # An engine that fails leaves its workers behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert status == 0, log.read_text()[-6000:]
        return log.read_text()

    return run
