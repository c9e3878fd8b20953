import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.no_memcheck


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    finished = subprocess.run([*launcher, *rendezvous, *arguments], text=True, capture_output=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.checkout
@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_split_layer_agrees_with_the_whole(device):
    printed = torchrun(Path(__file__).parents[2] / "examples/tensor_parallel.py")
    assert float(re.search(r"2 ranks differ from the whole layer by ([\d.]+)%", printed)[1]) < 1


@pytest.mark.gpu
def test_the_benchmark_prints_a_row_for_each_collective():
    assert len(re.findall(r"^\| all_\w+ \| 3 \| \d", torchrun("-m", "neve.bench.collectives", "3"), re.MULTILINE)) == 4
