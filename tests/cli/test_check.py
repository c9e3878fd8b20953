"""`neve check`"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import neve
from neve.check import worker
from neve.check.messages import Case, Outcome, Started
from neve.check.samples import CHECKED_SAMPLES, EVERY_SAMPLE, formats
from neve.check.supervisor import supervise
from neve.cli import main
from tests.support.workers import work_as_named

check = sys.modules["neve.cli.check"]  # The package's own `check` is the command.


def test_every_sample_has_a_name_of_its_own():
    assert len(CHECKED_SAMPLES) == len(EVERY_SAMPLE) + len(formats.SAMPLES)


@pytest.mark.parametrize("name", CHECKED_SAMPLES)
def test_the_reference_takes_each_sample_in_float16(name):
    results = CHECKED_SAMPLES[name].run(CHECKED_SAMPLES[name].arguments("cpu", dtype=torch.float16))
    assert results and not any(result.double().isnan().any() for result in results)


def test_a_fault_or_a_hang_costs_only_its_own_case():
    cases = [Case(name, "") for name in ("first", "abort", "second", "hang", "raise", "last")]
    outcomes = {case.sample: (status, reason) for case, status, reason in supervise(work_as_named, cases, patience=5)}
    assert outcomes == {
        **dict.fromkeys(("first", "second", "last"), ("passed", "")),
        "abort": ("failed", "its process ended with status -9"),
        "hang": ("failed", "it did not finish within 5 s"),
        "raise": ("failed", "an illegal memory access"),
    }


def test_the_worker_tells_wrong_from_refused_from_faulted(monkeypatch):
    def on_the_cpu(case, tokens, device):
        (result,) = CHECKED_SAMPLES["rms_norm"].run(worker._draw(Case("rms_norm", "float16"), tokens))
        if device == "cuda" and case.sample == "linear":
            raise neve.UnsupportedError("not here")
        if device == "cuda" and case.sample == "moe" and Outcome(Case("linear", ""), "refused", "not here") in sent:
            raise RuntimeError("CUDA error")
        result[-1, -1] += device == "cuda" and case.sample == "layer_norm" and tokens > 7
        return (result,)

    monkeypatch.setattr(worker, "_run", on_the_cpu)
    cases = [Case(name, "") for name in ("rms_norm", "layer_norm", "linear", "moe", "sample")]
    worker.run_cases(cases, (sent := []).append)
    outcomes = [message for message in sent if not isinstance(message, Started)]
    assert [outcome.status for outcome in outcomes] == ["passed", "failed", "refused", "failed"]
    assert "with 300 tokens" in outcomes[1].reason and "(299, 639)" in outcomes[1].reason


@pytest.mark.parametrize(("status", "code"), [("passed", 0), ("refused", 0), ("failed", 1)])
def test_the_table_and_the_json_say_the_same(monkeypatch, status, code):
    machine = dict.fromkeys(("gpu", "capability", "driver", "tier", "target", "torch", "neve"), "[bold]T4")
    monkeypatch.setattr(check, "_describe_machine", lambda: machine)
    monkeypatch.setattr(check, "supervise", lambda _, cases: (Outcome(case, status, "the reason") for case in cases))
    table, listed = (CliRunner().invoke(main, ["check", "--only", "rms_n*", *more]) for more in ([], ["--json"]))
    assert table.exit_code == listed.exit_code == code
    assert "[bold]T4" in table.stdout and f"4 {status}" in table.stdout and "4/4" in table.stderr
    assert ("the reason" in table.stdout) == (status != "passed")
    last = {"sample": "rms_norm_rope", "dtype": "float16", "status": status, "reason": "the reason"}
    assert json.loads(listed.stdout)["results"][3] == last and json.loads(listed.stdout)["gpu"] == "[bold]T4"


def test_it_says_what_is_missing(monkeypatch):
    assert "no sample matches 'rms'" in CliRunner().invoke(main, ["check", "--only", "rms"]).stderr
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(main, ["check"])
    assert result.exit_code == 1 and "there is no GPU" in result.stderr


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.no_memcheck
def test_it_catches_a_planted_wrong_kernel_and_survives_one_that_faults(tmp_path):
    package = shutil.copytree(Path(neve.__file__).parent, tmp_path / "neve", copy_function=shutil.copyfile)
    for name, right, wrong in (
        ("extras/gated_sum.cu", "if (gate.data)", "if (gate.data && blockIdx.x != 200)"),
        ("attention/merge_attention.cu", "await_previous_kernel();", "*(volatile int*)8 = 0;"),
    ):
        text = (package / "ops" / name).read_text()
        assert right in text
        (package / "ops" / name).write_text(text.replace(right, wrong))
    command = [sys.executable, "-m", "neve", "check", "--json", "--only=gated_sum", "--only=merge*", "--only=packbits"]
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths})
    assert finished.returncode == 1, finished.stderr
    results = json.loads(finished.stdout)["results"]
    assert [result["status"] for result in results] == ["failed"] * 4 + ["passed"] * 2
    assert "differs from the reference" in results[0]["reason"] and "illegal memory access" in results[2]["reason"]
