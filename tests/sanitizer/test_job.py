import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.no_memcheck, pytest.mark.checkout]


@pytest.mark.parametrize("case", ["sound", "overrun"])
def test_memcheck_fails_on_a_write_of_16_bytes_past_a_tensor(case):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    command = ["make", "memcheck", f"NEVE_PYTHON={sys.executable}", f"SANITIZED=tests/sanitizer/planted.py -k {case}"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], text=True, capture_output=True)
    found = "Invalid __global__ write" in finished.stdout
    assert (finished.returncode != 0, found) == (case == "overrun",) * 2, finished.stdout + finished.stderr
